#!/bin/bash
# Compiles DeepEP for the GPUs in TORCH_CUDA_ARCH_LIST, and installs it. Run it beside requirements.lock.
#
# DeepEP has no wheel. vLLM's source distribution has the script that builds it, with the commit and the
# patches that this version of vLLM needs.
set -euo pipefail

work=$(mktemp --directory)
export UV_CONSTRAINT=$PWD/requirements.lock UV_NO_CACHE=1

# A lock file has the archive's address and hash. `pip download` would run vLLM's setup.py.
grep '^vllm==' requirements.lock | uv pip compile - --quiet --no-deps --format pylock.toml > "$work/pylock.toml"
read -r url hash < <(python -c '
import sys, tomllib
source = tomllib.load(sys.stdin.buffer)["packages"][0]["sdist"]
print(source["url"], source["hashes"]["sha256"])' < "$work/pylock.toml")
curl --fail --silent --show-error --location --retry 3 --output "$work/vllm.tar.gz" "$url"
echo "$hash  $work/vllm.tar.gz" | sha256sum --check --quiet
tar --extract --file "$work/vllm.tar.gz" --directory "$work" --strip-components 2 --wildcards '*/tools/ep_kernels'

bash "$work/ep_kernels/install_python_libraries.sh" --mode wheel --workspace "$work/build"
uv pip install --compile-bytecode "$work"/build/dist/*.whl
rm -rf "$work"
