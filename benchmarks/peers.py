"""Installs Open MPI, UCC, MPICH and Intel MPI, and says how to start each."""

import os
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("mpi_bench.c")
NUMPY_BENCH = SOURCE.with_name("numpy_bench.py")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "allfold-peers"
OPENMPI, MPICH, INTEL = CACHE / "openmpi", CACHE / "mpich", CACHE / "intel"


def install() -> None:
    conda = ["micromamba", "create", "-q", "-y", "-c", "conda-forge", "-p"]
    recipes = {
        OPENMPI: [*conda, str(OPENMPI), "openmpi", "ucc"],
        MPICH: [*conda, str(MPICH), "mpich"],
        INTEL: ["pip", "install", "-q", "-I", "--prefix", str(INTEL), "impi_rt", "impi-devel"],
    }
    for prefix, recipe in recipes.items():
        if not (prefix / "include/mpi.h").exists():
            subprocess.run(recipe, check=True, stdout=sys.stderr)
        bench = prefix / "mpi_bench"
        if not bench.exists() or bench.stat().st_mtime < SOURCE.stat().st_mtime:
            library = min((prefix / "lib").glob("libmpi.so*"))
            flags = [f"-I{prefix}/include", f"-Wl,-rpath,{prefix}/lib"]
            subprocess.run(["gcc", "-O2", SOURCE, library, *flags, "-o", bench], check=True)


def launch_lines(backend: str, ranks: int, numpy: bool) -> dict[str, list[str]]:
    """Each peer's launch line, with the fastest settings found for it."""

    def bench(prefix: Path) -> str:
        library = min((prefix / "lib").glob("libmpi.so*"))
        in_python = f"env MPI4PY_LIBMPI={library} {sys.executable} {NUMPY_BENCH} mpi4py"
        return in_python if numpy else f"{prefix}/mpi_bench"

    shm = backend == "shm"
    crowded = ranks > len(os.sched_getaffinity(0))
    keep_heap = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000"
    ucx = f"UCX_TLS=self,{'sm' if shm else 'tcp'}"
    mpirun = (
        f"{OPENMPI}/bin/mpirun --allow-run-as-root -n {ranks} --prtemca prte_if_include lo "
        "--mca btl_tcp_if_include lo "
    ) + (
        "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        if crowded
        else "--bind-to core"
    )
    hydra = f"bin/mpiexec -launcher fork -hosts 127.0.0.1 -iface lo -n {ranks}"
    ob1 = f"{mpirun} --mca pml ob1 --mca btl self,{'sm' if shm else 'tcp'}"
    intel = (
        f"I_MPI_ROOT={INTEL} PATH={INTEL}/bin:/usr/bin:/bin LD_LIBRARY_PATH={INTEL}/lib "
        f"FI_PROVIDER_PATH={INTEL}/lib "
        # Without pt2pt, Intel MPI's collectives keep using shared memory.
        + (
            "I_MPI_FABRICS=shm"
            if shm
            else "I_MPI_FABRICS=ofi FI_PROVIDER=tcp I_MPI_COLL_INTRANODE=pt2pt"
        )
        + (" I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1" if crowded else "")
    )
    lines = {
        "openmpi": f"{keep_heap} {ob1} --mca smsc ^cma {bench(OPENMPI)}",
        "ucc": f"{ucx} {mpirun} --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any "
        f"--mca btl self --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 {bench(OPENMPI)}",
        "intel": f"{intel} {INTEL}/{hydra} {bench(INTEL)}",
    }
    if not crowded:  # MPICH never yields, so it takes milliseconds per call when crowded.
        fabric = ucx if shm else "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp"
        lines["mpich"] = f"{fabric} {MPICH}/{hydra} -bind-to core {bench(MPICH)}"
    return {name: ["env", *line.split()] for name, line in lines.items()}
