# Bash functions that build real programs against a stand-in CUDA toolkit, and run them on the simulated driver.
# The toolkit has no file of NVIDIA's, and what it builds cannot run on a GPU.

clients=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
checkout=$(realpath "$clients/../..")
built=${CARGO_TARGET_DIR:-$checkout/target}/debug
# A folder of its own, so that a build for a real GPU never picks up kernels with no code.
candle_target=${CANDLE_TARGET_DIR:-$checkout/examples/candle/target/simulated}
toolkit=$candle_target/toolkit

# traps RUST_SOURCES...: for each foreign function that the sources declare, a weak C function that traps.
traps() {
  grep -rhoP 'pub (unsafe )?fn \K\w+' "$@" | sort -u |
    sed 's/.*/__attribute__((weak)) void &(void) { __builtin_trap(); }/'
}

# Makes the toolkit, unless it is up to date. Its lib/ has only names, for the linker; its run/ has cuBLAS and cuRAND.
make_toolkit() {
  local inputs=("$clients"/{setup.sh,nvcc,cublas.c} "$checkout/examples/candle/Cargo.lock")
  if cat "${inputs[@]}" | cmp -s - "$toolkit/made-from"; then return; fi
  local packages cudarc kernels library soname
  packages=$(cargo metadata --quiet --format-version 1 --features cuda --manifest-path "$checkout/examples/candle/Cargo.toml")
  cudarc=$(grep -oP '"manifest_path":"\K[^"]*/cudarc-[^/"]*' <<<"$packages")
  kernels=$(grep -oP '"manifest_path":"\K[^"]*/candle-kernels-[^/"]*' <<<"$packages")

  mkdir -p "$toolkit"/{bin,lib,run}
  install "$clients/nvcc" "$toolkit/bin"
  traps "$kernels/src/ffi.rs" | cc -c -fPIC -xc - -o "$toolkit/launchers.o"
  for library in driver:libcuda.so.1 runtime:libcudart.so.13 cublas:libcublas.so.13 cublaslt:libcublasLt.so.13 \
    curand:libcurand.so.10 nvrtc:libnvrtc.so.13; do
    soname=${library#*:}
    traps "$cudarc/src/${library%:*}/sys" | grep -E ' void (cu|nvrtc)' |
      cc -shared -fPIC -xc - -Wl,-soname,"$soname" -o "$toolkit/lib/${soname%.*}"
  done
  traps "$cudarc"/src/{cublas,curand}/sys | grep -E ' void cu' |
    cc -shared -fPIC "$clients/cublas.c" -xc - -L"$toolkit/lib" -lcuda -o "$toolkit/run/libcublas.so.13"
  ln -sf libcublas.so.13 "$toolkit/run/libcurand.so.10"
  cat "${inputs[@]}" >"$toolkit/made-from"
}

# candle_cargo ARGUMENTS...: cargo, with the stand-in toolkit and candle's build folder.
candle_cargo() {
  make_toolkit
  PATH=$toolkit/bin:$PATH NVCC=$toolkit/bin/nvcc CUDA_HOME=$toolkit CUDA_COMPUTE_CAP=90 \
    CARGO_TARGET_DIR=$candle_target CARGO_INCREMENTAL=0 cargo "$@"
}

# build_driver [CARGO_ARGUMENTS...]
build_driver() {
  cargo build --manifest-path "$checkout/Cargo.toml" -p tracing-cuda-sim "$@"
}

# use_driver FOLDER: copies the simulated driver there, since another build can replace it. The programs that this shell
# starts then find it, and any other library or program in that folder.
use_driver() {
  cp "$built/deps/libtracing_cuda_sim.so" "$1/libcuda.so"
  ln -s libcuda.so "$1/libcuda.so.1"
  ln -s libcuda.so "$1/libcupti.so.13"
  export PATH=$1:$PATH LD_LIBRARY_PATH=$1:$toolkit/run CUPTI_LIBRARY_PATH=$1/libcupti.so.13
}
