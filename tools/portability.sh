#!/usr/bin/env bash
# Checks the pinned digests on other systems, each installed under build/portability.
# Usage: tools/portability.sh SYSTEM [pytest options]
#   host          this Linux, macOS or Windows machine: also threads, the cache and the command
#   windows       the same tests under Wine; needs Debian's wine and wine64, and micromamba
#   macos         compiles and links every kernel and the runtime for arm64-apple-darwin
#   macos-qemu    runs that Mach-O code in an emulated Linux process; needs what aarch64 needs
#   musl          runs the exported C library with musl; needs Debian's musl-tools
#   aarch64       under emulation; needs Debian's qemu-user and mmdebstrap
#   lowest        the lowest version of each dependency that needs no GPU, except PyTorch
#   lowest-torch  the lowest version of PyTorch
#   avx512        the AVX-512 loops, lowered to this CPU's AVX2
#   no-fma        baseline x86-64 code, with glibc's fma in software
#   float-modes   every kernel recompiled in each floating-point mode
#   python3.N     that interpreter, from the PATH
#   python3.Nt    that free-threaded interpreter, which also runs the thread stress test in full
set -euo pipefail
cd "$(dirname "$0")/.."
system=${1:?SYSTEM is required} && shift
pytest_options=("$@")
install_directory=build/portability/$system
package_directory=$install_directory/packages
python=(python3) pip_arguments=(. hypothesis ml_dtypes mpmath pytest scipy)

# Prints NAME==VERSION for the lower bound of each dependency, and of those in the extras "$@".
list_lowest_versions() {
    python3 - "$@" <<'PYTHON'
import re, sys, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]
for requirement in sum(extras, project["dependencies"]):
    print("==".join(re.match(r"(.+)>=([\d.]+)", requirement).groups()))
PYTHON
}

install_windows() {
    local python_directory=$PWD/$install_directory/python
    # conda-forge's copy of Microsoft's C runtime replaces Wine's.
    export WINEPREFIX=$PWD/$install_directory/wine WINEDEBUG=-all
    export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml='
    export WINEPATH=Z:$python_directory/Library/mingw-w64/bin
    [[ -d $WINEPREFIX ]] || {
        micromamba create --quiet --yes --prefix "$python_directory" --platform win-64 \
            --channel conda-forge python=3.12 m2w64-gcc
        rm "$python_directory/DLLs/_wmi.pyd" # `platform` would query WMI, which Wine lacks in part
        wine winecfg -v win10
    }
    python=(wine "$python_directory/python.exe")
    package_directory=$python_directory/Lib/site-packages
    pip_arguments+=(--python-version 3.12 --platform win_amd64 colorama matplotlib)
}

install_aarch64() {
    [[ -d $install_directory ]] || {
        mkdir -p "$install_directory"
        mmdebstrap --quiet --variant=extract --architectures=arm64 \
            --include=python3,libpython3-dev,libstdc++6 bookworm "$install_directory"
    }
    python=(qemu-aarch64 -L "$PWD/$install_directory" "$PWD/$install_directory/usr/bin/python3")
    pip_arguments+=(--python-version 3.11 --platform=manylinux{2014,_2_27,_2_28}_aarch64)
}

case $system in
host) pip_arguments+=(matplotlib) ;;
windows) install_windows ;;
aarch64 | macos-qemu) install_aarch64 ;;
macos | musl | avx512 | float-modes) ;;
lowest | lowest-torch)
    extras=(cuda dask jax numba plot)
    [[ $system == lowest ]] || extras=(torch)
    lowest_versions=$(list_lowest_versions "${extras[@]}")
    # shellcheck disable=SC2206 # one word for each line
    pip_arguments+=($lowest_versions distributed nvidia-cuda-nvcc)
    ;;
no-fma) python=(env ISORAND_CPU=baseline 'GLIBC_TUNABLES=glibc.cpu.hwcaps=-FMA,-FMA4' python3) ;;
python3.*t)
    version=${system#python}
    python=("$system") pip_arguments+=(--python-version "${version%t}" --abi "cp${version/./}")
    ;;
python3.*) python=("$system") pip_arguments+=(--python-version "${system#python}") ;;
*) echo "unknown SYSTEM: $system" >&2 && exit 2 ;;
esac
python3 -m pip install --quiet --upgrade --no-compile --only-binary :all: \
    --target "$package_directory" "${pip_arguments[@]}"
export PYTHONPATH=$PWD/$package_directory
[[ $system != windows ]] || unset PYTHONPATH

# Wine needs pipes for its standard streams. The expansion of the array suits macOS's Bash 3.
run_tests() {
    : | "${python[@]}" -m pytest -q "$@" ${pytest_options[@]+"${pytest_options[@]}"} 2>&1 | cat
}

check_digests() {
    local selection='regime_digest or kernel_digest or layouts or ufunc_digest[ or test_digest['
    run_tests tests/reproducibility/test_digests.py tests/reproducibility/test_ufunc_digests.py \
        tests/reproducibility/test_ars_engine.py "$@" \
        -k "cpu and ($selection) or float_mode_is_preserved or thread_counts"
}

case $system in
host | windows)
    check_digests
    run_tests tests/core/platform tests/cli/test_commands.py tests/core/runtime/test_tiering.py \
        tests/core/backends/test_cache_files.py tests/core/backends/test_kernel_cache.py \
        tests/fault_injection/test_offset_reservation.py
    ;;
macos)
    run_tests tests/core/platform/test_cross_compilation.py -m '' -k 'macos or apple'
    check_digests -p helpers.cross_linking
    ;;
macos-qemu) check_digests -p helpers.cross_linking ;;
avx512)
    check_digests -p helpers.lowered_avx512
    run_tests -p helpers.lowered_avx512 tests/core/kernels
    ;;
musl) run_tests tests/core/platform/test_exported_library.py -m '' -k musl ;;
lowest)
    check_digests
    run_tests tests/integration/test_dask.py tests/integration/test_numba.py
    run_tests tests/integration/test_jax.py tests/cli/test_commands.py \
        tests/core/runtime/test_process_environment.py -k 'eager or plot or progress or cuda_error'
    run_tests tests/core/backends/test_ptx.py -k 'contiguous_kernels and float32'
    run_tests tests/device_code/test_fragments.py
    ;;
lowest-torch)
    run_tests tests/integration/test_torch_layers.py tests/integration/test_torch_override.py
    ;;
float-modes)
    for mode in flush upward downward inward; do
        run_tests tests/reproducibility/test_digests.py -k "float_mode_is_preserved and $mode"
    done
    ;;
*) check_digests ;;
esac
if [[ $system == python3.*t ]]; then
    "${python[@]}" tests/helpers/thread_stress.py
fi
