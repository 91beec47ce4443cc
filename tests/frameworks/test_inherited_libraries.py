"""With SPAWNSAFE_INHERIT=1, ranks have the state that these libraries keep in the parent."""

import pytest

INHERIT = {"SPAWNSAFE_INHERIT": "1"}
TRAIN = """
        import os, torch, torch.distributed as dist, torch.multiprocessing as mp

        def train(rank, rate):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
            torch.nn.init.zeros_(model.module.weight)
            model(torch.ones(1, 1)).sum().backward()
            torch.optim.SGD(model.parameters(), rate).step()
            dist.destroy_process_group()
            return model.module.weight.item()
"""


@pytest.fixture
def inheriting(opted_in):
    """Runs a program, which must give no warning of spawnsafe's."""

    def run(source, stock_says=None, **variables):
        outcome = opted_in(source, stock_says, **INHERIT, **variables)
        assert "SpawnSafeWarning" not in outcome.err, outcome.err
        return outcome

    return run


def test_an_absl_program_trains(inheriting, programs):
    programs.write("late.py", "from absl import flags\nDOUBLED = flags.FLAGS.rate * 2")
    outcome = inheriting(f"""{TRAIN}
        from absl import app, flags, logging

        FLAGS = flags.FLAGS
        RATE = flags.DEFINE_float("rate", 0.1, "")
        flags.DEFINE_alias("lr", "rate")
        flags.DEFINE_multi_string("split", ["train"], "")

        def work(rank):
            import late
            logging.debug("weight %s %s %s %s", train(rank, RATE.value), FLAGS.split, FLAGS.tag, late.DOUBLED)

        def main(_):
            import late
            logging.set_verbosity(logging.DEBUG)
            mp.spawn(work, nprocs=2)

        if __name__ == "__main__":
            flags.DEFINE_string("tag", "none", "")
            app.run(main, ["main.py", "--lr=0.5", "--split=a", "--split=b", "--tag=x"])
    """)
    assert outcome.err.count("weight -0.5 ['a', 'b'] x 1.0") == 2, outcome.err


def test_a_hydra_program_trains(inheriting, programs):
    programs.write(
        "conf/job.yaml", "rate: ${half:1}\nname: ${hydra:job.name}\nhydra: {run: {dir: out}, job: {chdir: true}}"
    )
    inheriting(
        f"""{TRAIN}
        import logging, hydra
        from omegaconf import OmegaConf

        log = logging.getLogger(__name__)

        def work(rank, config):
            assert hydra.compose("job", ["rate=3"]).rate == 3
            assert os.path.isdir(hydra.utils.to_absolute_path("conf"))
            log.info("weight %s of %s", train(rank, config.rate), config.name)

        @hydra.main("conf", "job", version_base=None)
        def main(config):
            OmegaConf.register_new_resolver("half", lambda number: number / 2)
            mp.spawn(work, (config,), nprocs=2)

        if __name__ == "__main__":
            main()
        """
    )
    assert (programs.folder / "out/main.log").read_text().count("weight -0.5 of main") == 2


def test_gin_loguru_and_gymnasium(inheriting, programs):
    outcome = inheriting("""
        import sys, gin, gymnasium, torch, torch.multiprocessing as mp
        from loguru import logger

        bound = logger.bind(part="model")

        @gin.configurable
        def schedule(steps=gin.REQUIRED, scale=1):
            return steps * scale

        @gin.configurable
        class Model:
            def __init__(self, width=1, activation=None, steps=0):
                self.parts = width, type(activation()).__name__, steps

        def work(rank):
            environment = gymnasium.make("Short-v0")
            bound.log("NOTICE", "{} {} {}", Model().parts, gin.config_is_locked(), environment.spec.max_episode_steps)
            logger.debug("too low")

        if __name__ == "__main__":
            gin.external_configurable(torch.nn.ReLU)
            gin.constant("WIDE", 64)
            gin.parse_config('''
                STEPS = 5
                Model.width = %WIDE
                Model.activation = @ReLU
                Model.steps = @long/schedule()
                schedule.steps = %STEPS
                long/schedule.scale = 10
            ''')
            gin.finalize()
            gymnasium.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
            logger.remove()
            logger.level("NOTICE", no=25)
            options = {"format": "{extra[part]} {message}", "level": "INFO"}
            logger.add(sys.stdout, **options)
            logger.add("written.log", mode="w", **options)
            logger.add("queued.log", enqueue=True, **options)
            logger.add("packed.log", compression="gz", **options)
            mp.spawn(work)
            assert open("packed.log").read().count("model") == 1
            bound.info("end")
    """)
    lines = ["model (64, 'ReLU', 50) True 3", "model end"]
    assert outcome.out.splitlines() == lines
    for name in ("written.log", "queued.log"):
        assert (programs.folder / name).read_text().splitlines() == lines


def test_transformers_auto_classes(inheriting):
    inheriting(
        """
        import torch.multiprocessing as mp, transformers

        class TinyConfig(transformers.PretrainedConfig):
            model_type = "tiny"

        class Tiny(transformers.PreTrainedModel):
            config_class = TinyConfig

        def work(rank):
            assert type(transformers.AutoModel.from_config(transformers.AutoConfig.for_model("tiny"))) is Tiny
            assert transformers.logging.get_verbosity() == transformers.logging.INFO
            assert len(transformers.logging.get_logger().handlers) == 1

        if __name__ == "__main__":
            transformers.AutoConfig.register("tiny", TinyConfig)
            transformers.AutoModel.register(TinyConfig, Tiny)
            transformers.logging.set_verbosity_info()
            mp.spawn(work)
        """,
        HF_HUB_OFFLINE="1",
    )


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_ranks_log_to_the_parents_wandb_run(inheriting, programs, mode):
    inheriting(
        """
        import os, torch.multiprocessing as mp, wandb

        def work(rank):
            assert wandb.run is run and wandb.config.rate == config.rate == 0.5
            wandb.log({"loss of the rank": 2})

        if __name__ == "__main__":
            quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
            run = wandb.init(config={"rate": 0.5}, settings=quiet)
            config = wandb.config
            mp.spawn(work)
            run.finish()
        """,
        WANDB_MODE=mode,
        WANDB_ERROR_REPORTING="false",
        **{f"WANDB_{name}_DIR": str(programs.folder) for name in ("CACHE", "CONFIG", "DATA")},
    )
    logs = list(programs.folder.glob("wandb/offline-run-*/*.wandb"))
    assert [b"loss of the rank" in log.read_bytes() for log in logs] == [True] * (mode == "offline")


def test_pillow_reads_a_truncated_image_in_a_worker(inheriting):
    source = """
        import io, os, torch
        from PIL import Image, ImageFile

        def decode(batch):
            return Image.open(io.BytesIO(batch[0])).convert("L").size, Image.MAX_IMAGE_PIXELS

        if __name__ == "__main__":
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = True, None
            Image.frombytes("L", (64, 64), os.urandom(4096)).save(file := io.BytesIO(), "PNG")
            options = {"collate_fn": decode, "num_workers": 1, "multiprocessing_context": "spawn"}
            assert list(torch.utils.data.DataLoader([file.getvalue()[:2000]], **options)) == [((64, 64), None)]
    """
    inheriting(source, stock_says="truncated")


def test_large_globals_that_only_a_resolver_or_a_query_reads(programs):
    programs.script("""
        import numpy, pandas, spawnsafe
        from omegaconf import OmegaConf
        from torch.utils.data import DataLoader

        TABLE, KEEP = numpy.zeros(100_000), numpy.zeros(100_000)

        def read(configs):
            return configs[0].last, len(pandas.DataFrame({"a": [3.0, 5.0]}).query("a in @KEEP"))

        if __name__ == "__main__":
            TABLE[-1], KEEP[-1] = 4, 5
            OmegaConf.register_new_resolver("last", lambda: int(TABLE[-1]))
            dataset, context = [OmegaConf.create({"last": "${last:}"})], spawnsafe.get_context()
            loader = DataLoader(dataset, num_workers=1, collate_fn=read, multiprocessing_context=context)
            assert list(loader) == [(4, 1)]
    """)


def test_settings_and_what_pickles_drop_arrive_as_under_fork(programs):
    programs.script("""
        import os, matplotlib, pandas, pydantic, spawnsafe, tokenizers
        from PIL import Image, ImageFont
        from torch.utils.data import DataLoader

        class Settings(pydantic.BaseModel):
            process: int = os.getpid()

        def read(_):
            options = pandas.get_option("display.max_rows"), matplotlib.rcParams["figure.dpi"], Settings().process
            objects = image.convert("RGBA").getpixel((0, 0)), font.getbbox("a"), tokenizer.encode("[A]").ids
            return repr((options, objects, matplotlib.colormaps[matplotlib.rcParams["image.cmap"]](0.5)))

        if __name__ == "__main__":
            pandas.set_option("display.max_rows", 7)
            matplotlib.colormaps.register(matplotlib.colormaps["gray"], name="own")
            matplotlib.rcParams.update({"figure.dpi": 37, "image.cmap": "own"})
            image, font = Image.new("P", (1, 1)), ImageFont.load_default(14)
            image.putpalette([1, 2, 3, 4], "RGBA")
            tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            tokenizer.add_special_tokens(["[A]"])
            tokenizer.encode_special_tokens = True
            forked, ours = (
                list(DataLoader(range(1), num_workers=1, collate_fn=read, multiprocessing_context=context))
                for context in ("fork", spawnsafe.get_context())
            )
            assert ours == forked, (ours, forked)
    """)
