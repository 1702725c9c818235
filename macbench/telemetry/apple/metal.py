"""Prints how many bytes Metal lets the GPU use."""

from ctypes import c_char_p, c_uint64, c_void_p

from macbench.telemetry import darwin
from macbench.telemetry.apple.foundation import Library


def main() -> None:
    metal = Library("/System/Library/Frameworks/Metal.framework/Metal", MTLCreateSystemDefaultDevice=(c_void_p,))
    objc = Library(
        "/usr/lib/libobjc.A.dylib",
        "/usr/lib/libobjc.dylib",
        sel_registerName=(c_void_p, c_char_p),
        objc_msgSend=(c_uint64, c_void_p, c_void_p),
    )
    # A program without a window may get no default device until this is loaded.
    darwin.library("/System/Library/Frameworks/CoreGraphics.framework/CoreGraphics")
    if device := metal.MTLCreateSystemDefaultDevice():
        print(objc.objc_msgSend(device, objc.sel_registerName(b"recommendedMaxWorkingSetSize")))


if __name__ == "__main__":
    main()
