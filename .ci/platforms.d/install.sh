# Part of .ci/platforms. Each install_NAME fills the current folder, and leaves a `python` there.

recipe=$(cat "$root/pyproject.toml" "${BASH_SOURCE[0]}" | sha256sum)
qemu=$top/qemu/usr/bin
apt=(
    apt-get -qq -o Dir::State::lists="$top/tools/lists" -o Dir::State::status=/dev/null
    -o Dir::Cache="$top/tools" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)"
    -o APT::Architectures::=amd64 -o APT::Architectures::=arm64
    -o Acquire::Languages=none -o Acquire::Retries=3
)

# once FOLDER FUNCTION: install, unless the same recipe has done so, or is doing so.
once() (
    folder=$top/$1
    mkdir -p "$top"
    exec 9>"$folder.lock"
    flock 9
    if [[ -f $folder/recipe && $(<"$folder/recipe") == "$recipe" ]]; then return; fi
    rm -rf "$folder"
    mkdir "$folder"
    cd "$folder"
    "$2"
    echo "$recipe" >recipe
)

# Unpack Debian's packages into root/.
unpack() {
    "${apt[@]}" download "$@"
    for package in *.deb; do dpkg-deb -x "$package" root; done
    rm ./*.deb
}

# install_packages RESOLUTION [OPTION...]: put convolt's dependencies, and then the newest of what its
# tests need, into site/.
install_packages() {
    local install=("$top/tools/bin/uv" pip install -q --python python3 --python-version 3.11)
    install+=(--only-binary :all: --target site "${@:2}")
    "${install[@]}" --resolution "$1" -r "$root/pyproject.toml"
    "${install[@]}" pytest hypothesis onnxruntime
}

# Under emulation, or Wine, Python would take many times as long over this.
precompile() {
    python3 -m compileall -qq -x '/(tests?|f2py|pygments/lexers|onnxruntime/[tq][a-z]*)/' "$@" || true
}

# Write `python`, which runs the lines on standard input. A hang must not stall CI.
launcher() {
    { printf '#!/usr/bin/env bash\nset -o pipefail\nlimit=(timeout -k 5 ${MOST_SECONDS:-3600})\n' && cat; } >python
    chmod +x python
}

install_tools() {
    python3 -m pip install -qq --target . uv
    mkdir -p lists/partial
    "${apt[@]}" update
}

install_qemu() {
    "${apt[@]}" download qemu-user-static:amd64
    dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/qemu-{aarch64,x86_64}-static
    rm ./*.deb
}

install_lowest() {
    install_packages lowest-direct
    launcher <<END
PYTHONPATH="$root/src:$PWD/site" exec "\${limit[@]}" "$(host_python)" -S "\$@"
END
}

install_old_x86() {
    once qemu install_qemu
    install_packages lowest-direct
    precompile site
    launcher <<END
export PYTHONPATH="$root/src:$PWD/site" QEMU_CPU=\${QEMU_CPU:-Haswell-noTSX,-bmi2,-f16c,check=off}
exec "\${limit[@]}" "$qemu/qemu-x86_64-static" "$(host_python)" -S "\$@"
END
}

host_python() {
    python3 -c 'import sys; print(sys.executable)'
}

install_arm() {
    unpack {python3.11-minimal,libpython3.11-{minimal,stdlib},libc6,libgcc-s1,libstdc++6}:arm64 \
        {zlib1g,libexpat1,libffi8,libssl3,libbz2-1.0,liblzma5,libuuid1,libsqlite3-0,libzstd1}:arm64
    install_packages highest --python-platform aarch64-manylinux_2_36
    precompile site root/usr/lib/python3.11
    once qemu install_qemu
    # LLVM reads /proc/cpuinfo, and qemu looks in the root first. Without this it sees a generic CPU.
    mkdir root/proc
    printf '%s\t: %s\n' processor 0 Features 'fp asimd crc32 atomics fphp asimdhp asimddp' \
        'CPU implementer' 0x41 'CPU part' 0xd0c >root/proc/cpuinfo
    launcher <<END
export PYTHONPATH="$root/src:$PWD/site" PYTHONHOME="$PWD/root/usr" QEMU_CPU=\${QEMU_CPU:-neoverse-n1}
exec "\${limit[@]}" "$qemu/qemu-aarch64-static" -L "$PWD/root" "$PWD/root/usr/bin/python3.11" "\$@"
END
}

install_windows() {
    unpack wine64:amd64 libwine:amd64 libz-mingw-w64
    cp root/usr/x86_64-w64-mingw32/lib/zlib1.dll root/usr/lib/x86_64-linux-gnu/wine/x86_64-windows/
    ln -sf wineserver64 root/usr/lib/wine/wineserver # Debian's wrapper has /usr built in
    micromamba create -y -q -r mamba -p "$PWD/py" --platform win-64 -c conda-forge python=3.11
    # Later typers need a DLL that Wine 8 lacks.
    install_packages highest --python-platform x86_64-pc-windows-msvc typer==0.16.0
    precompile site py/Lib
    # Without mscoree and mshtml, Wine does not offer to download Mono and Gecko. NumPy needs
    # conda-forge's ucrtbase. Python cannot take Unix files as its standard streams, but pipes work.
    launcher <<END
export WINEPREFIX="$PWD/prefix" WINEDEBUG=-all WINEPATH="Z:$PWD/py/Library/bin"
export WINEDLLOVERRIDES="mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe=;ucrtbase=n,b"
export WINESERVER="$PWD/root/usr/lib/wine/wineserver64" WINELOADER="$PWD/root/usr/lib/wine/wine64"
export PYTHONPATH="Z:$root/src;Z:$PWD/site"
true | "\${limit[@]}" "\$WINELOADER" "$PWD/py/python.exe" "\$@" 2>&1 | cat
END
}
