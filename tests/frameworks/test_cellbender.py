"""CellBender 0.3.0 saves pyro objects that hold weak references, and can't finish without reading them back."""

import tarfile

import anndata
import numpy
import scipy.sparse

COMMAND = "from cellbender.base_cli import main; main()"
ARGUMENTS = "remove-background --input raw.h5ad --output out.h5 --epochs 1 --cpu-threads 1"
SIZES = "--expected-cells 150 --total-droplets-included 400"


def write_droplets(path, cells=150, empty=3000, genes=60):
    """Two kinds of cell, each with its own half of the genes, over an even background."""
    random = numpy.random.default_rng(7)
    rates = numpy.full((cells + empty, genes), 2.0) * random.uniform(0.8, 1.2, (cells + empty, 1))
    rates[: cells // 2, : genes // 2] += 100
    rates[cells // 2 : cells, genes // 2 :] += 100
    anndata.AnnData(scipy.sparse.csr_matrix(random.poisson(rates))).write_h5ad(path)


def test_remove_background_finishes_only_with_the_opt_in(programs):
    write_droplets(programs.folder / "raw.h5ad")
    command = ("-c", COMMAND, *ARGUMENTS.split(), *SIZES.split())
    # The release is older than torch.load's present default. Without a PATH it skips its HTML report.
    variables = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "PATH": "/bin"}

    stock = programs.python(*command, env=variables)
    assert stock.code != 0 and "weakref" in stock.out + stock.err
    assert not (programs.folder / "out_filtered.h5").exists()

    programs.python(*command, env={**variables, "SPAWNSAFE": "1"}).succeeded()
    assert (programs.folder / "out_filtered.h5").exists()
    with tarfile.open(programs.folder / "ckpt.tar.gz") as checkpoint:
        assert any(name.endswith("_model.torch") for name in checkpoint.getnames())
