"""Each of torch's settings reads in a child with the parent's state as it does in a forked one."""

import pytest

PROGRAM = """
    import argparse, multiprocessing, sys, warnings
    import torch, spawnsafe

    cuda, future = "torch.backends.cuda", "torch.__future__"
    # How to change it, and what shows the change.
    TABLE = {
        f"{cuda}.enable_cudnn_sdp(not {cuda}.cudnn_sdp_enabled())": f"{cuda}.cudnn_sdp_enabled()",
        f"{cuda}.allow_fp16_bf16_reduction_math_sdp(True)": f"{cuda}.fp16_bf16_reduction_math_sdp_allowed()",
        f"{cuda}.matmul.allow_fp16_reduced_precision_reduction = False, False":
            f"{cuda}.matmul.allow_fp16_reduced_precision_reduction_split_k",
        f"{cuda}.matmul.allow_bf16_reduced_precision_reduction = False":
            f"{cuda}.matmul.allow_bf16_reduced_precision_reduction",
        f"{cuda}.preferred_linalg_library('cusolver')": f"str({cuda}.preferred_linalg_library())",
        "torch.backends.mha.set_fastpath_enabled(False)": "torch.backends.mha.get_fastpath_enabled()",
        "torch.backends.quantized.engine = 'qnnpack'": "torch.backends.quantized.engine",
        "torch.backends.opt_einsum.enabled = not torch.backends.opt_einsum.enabled":
            "torch.backends.opt_einsum.enabled",
        "torch.backends.nnpack.set_flags(False)": "torch.backends.nnpack.set_flags(False)",
        "torch.set_flush_denormal(True)": "torch.tensor(1e-30).mul(1e-10).item()",
        "torch.set_autocast_dtype('cpu', torch.float16)": "torch.get_autocast_dtype('cpu')",
        f"{future}.set_swap_module_params_on_conversion(True)": f"{future}.get_swap_module_params_on_conversion()",
        f"{future}.set_overwrite_module_params_on_conversion(True)":
            f"{future}.get_overwrite_module_params_on_conversion()",
        "torch.serialization.add_safe_globals([argparse.Namespace])":
            "argparse.Namespace in torch.serialization.get_safe_globals()",
        "torch.serialization.set_crc32_options(False)": "torch.serialization.get_crc32_options()",
        "torch.hub.set_dir('models')": "torch.hub.get_dir()",
        "torch.distributions.Distribution.set_default_validate_args(False)": "torch.distributions.Normal(0, -1).scale",
        "torch.sparse.check_sparse_tensor_invariants.enable()":
            "torch.sparse.check_sparse_tensor_invariants.is_enabled()",
        "torch.set_printoptions(precision=1)": "str(torch.tensor(0.25))",
        "torch.set_warn_always(True)": "torch.is_warn_always_enabled()",
        "torch.use_deterministic_algorithms(True, warn_only=True)": "torch.get_deterministic_debug_mode()",
        "torch._dynamo.config.cache_size_limit = 77": "torch._dynamo.config.cache_size_limit",
    }

    def look(expression):
        try:
            return repr(eval(expression))
        except Exception as error:
            return type(error).__name__

    def see(*_):
        return "torch._dynamo" in sys.modules, {shown: look(shown) for shown in TABLE.values()}

    if __name__ == "__main__":
        import torch.backends.opt_einsum
        before, lacking = see()[1], set()
        torch.backends.nnpack.set_flags(True)
        for change, shown in TABLE.items():
            try:
                exec(change)
            except (AttributeError, TypeError, RuntimeError):  # this release or build lacks it
                lacking.add(shown)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            _, forked = pool.apply(see)
        del pool
        assert len(lacking) < 5 and {shown for shown in forked if forked[shown] == before[shown]} <= lacking, lacking
        warnings.simplefilter("error", spawnsafe.SpawnSafeWarning)
        ((has_compiler, spawned),) = spawnsafe.run(see, inherit=True)
        assert spawned == forked, set(spawned.items()) ^ set(forked.items())
        assert not has_compiler and not torch.cuda.is_initialized()
"""


@pytest.mark.linux
def test_settings_arrive_as_under_fork(programs):
    programs.script(PROGRAM)
