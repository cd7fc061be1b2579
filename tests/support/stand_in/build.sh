#!/bin/sh
# Builds the stand-ins for NVIDIA's and AMD's libraries: build.sh NVIDIA_PACKAGES OUTPUT
set -eu
source=$(dirname "$0") out=$2
flags="-std=gnu11 -O2 -Wall -Werror -shared -fPIC -pthread -Wl,-Bsymbolic"
for package in nccl cuda_runtime cuda_nvcc cuda_cccl nvml_dev; do
    flags="$flags -isystem $1/$package/include"
done
mkdir -p "$out/driver" "$out/nccl" "$out/old-nccl" "$out/rccl"

build() {
    library=$1
    shift
    # shellcheck disable=SC2086
    cc $flags -Wl,-soname,"$(basename "$library")" -o "$out/$library" "$@"
}
build_nccl() {
    build "$@" "$source/nccl.c" "$source/reduce.c" "$out/driver/libcuda.so.1" -lm
}

build driver/libcuda.so.1 "$source/driver.c" "$source/hip.c"
build driver/libnvidia-ml.so.1 "$source/nvml.c"
build_nccl nccl/libnccl.so.2
build_nccl old-nccl/libnccl.so.2 -DVERSION=22105
build_nccl rccl/librccl.so.1 -DVERSION=22203 -DRCCL
