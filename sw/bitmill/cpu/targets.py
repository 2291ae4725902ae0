"""The systems that a model can be exported for, and how C code asks each about its processor."""

from typing import NamedTuple

from bitmill.cpu.codegen import isa


class Check(NamedTuple):
    """What code needs of a processor, in words and as the body of a C function that tests it."""

    needs: str
    body: str = "    return 1;"
    includes: str = ""


class Target(NamedTuple):
    triple: str
    instruction_set: isa.InstructionSet
    check: Check


def _x86(needs: str, states: int, ebx: int, ecx: int) -> Check:
    """Check the register states that the system must save, and the bits of CPUID's leaf 7."""
    body = f"""\
    static int known; /* CPUID is slow, so it is asked once: 1 is no, and 2 is yes. */
    if (!__atomic_load_n(&known, __ATOMIC_RELAXED)) {{
        unsigned a, b, c, d, saved = 0, wanted = bit_OSXSAVE | bit_AVX | bit_POPCNT;
        if (__get_cpuid(1, &a, &b, &c, &d) && (c & wanted) == wanted)
            __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
        int found = (saved & {states:#x}) == {states:#x} &&
                    __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
                    (b & {ebx:#x}u) == {ebx:#x}u && (c & {ecx:#x}u) == {ecx:#x}u;
        __atomic_store_n(&known, 1 + found, __ATOMIC_RELAXED);
    }}
    return __atomic_load_n(&known, __ATOMIC_RELAXED) == 2;"""
    return Check(needs, body, "#include <cpuid.h>\n")


def _linux_arm(needs: str, macro: str, bit: int) -> Check:
    """Check Arm's features. With no C library to ask, the program must be compiled for them."""
    body = f"""\
#if __STDC_HOSTED__
    return (int)(getauxval(AT_HWCAP) >> {bit} & 1);
#elif defined({macro})
    return 1;
#else
#error "Without a C library, compile with the -march or -mfpu that defines {macro}."
#endif"""
    return Check(needs, body, "#if __STDC_HOSTED__\n#include <sys/auxv.h>\n#endif\n")


_ARMV8 = Check("any 64-bit Arm processor")
_X86 = Check("any x86-64 processor")
_NEON = _linux_arm("ARMv7 with NEON", "__ARM_NEON", 12)
_DOTPROD = _linux_arm(
    "a 64-bit Arm processor with dot-product instructions (Cortex-A55, A75 or later)",
    "__ARM_FEATURE_DOTPROD",
    20,
)
_APPLE_DOTPROD = Check(
    "an Apple A13 or later, and iOS 15 or later to say so",
    """\
    int found = 0;
    size_t size = sizeof found;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &found, &size, NULL, 0) == 0 && found;""",
    "#include <sys/sysctl.h>\n",
)
_AVX2_AND_BMI2 = 1 << 5 | 1 << 8
_AVX512_F_DQ_BW_VL = 1 << 16 | 1 << 17 | 1 << 30 | 1 << 31
_VBMI_VNNI_VPOPCNTDQ = 1 << 1 | 1 << 11 | 1 << 14
_AVX2 = _x86("AVX2 (Haswell, Zen or later)", 0x06, _AVX2_AND_BMI2, 0)
_AVX512 = _x86(
    "AVX-512 with VNNI and VPOPCNTDQ (Ice Lake, Zen 4 or later)",
    0xE6,
    _AVX2_AND_BMI2 | _AVX512_F_DQ_BW_VL,
    _VBMI_VNNI_VPOPCNTDQ,
)

TARGETS = {
    "aarch64-linux": Target("aarch64-unknown-linux-gnu", isa.NEON, _ARMV8),
    "aarch64-linux-dotprod": Target("aarch64-unknown-linux-gnu", isa.NEON_DOT, _DOTPROD),
    "armv7-linux": Target("armv7-unknown-linux-gnueabihf", isa.NEON_ARMV7, _NEON),
    "aarch64-android": Target("aarch64-unknown-linux-android21", isa.NEON, _ARMV8),
    "aarch64-android-dotprod": Target("aarch64-unknown-linux-android21", isa.NEON_DOT, _DOTPROD),
    "armv7-android": Target("armv7-unknown-linux-androideabi21", isa.NEON_ARMV7, _NEON),
    "x86_64-android": Target("x86_64-unknown-linux-android21", isa.PORTABLE, _X86),
    "arm64-ios": Target("arm64-apple-ios13.0", isa.NEON, _ARMV8),
    "arm64-ios-dotprod": Target("arm64-apple-ios13.0", isa.NEON_DOT, _APPLE_DOTPROD),
    "arm64-ios-simulator": Target(
        "arm64-apple-ios14.0-simulator", isa.NEON_DOT, Check("any Mac with an Arm processor")
    ),
    "x86_64-ios-simulator": Target("x86_64-apple-ios13.0-simulator", isa.PORTABLE, _X86),
    "x86_64-linux": Target("x86_64-unknown-linux-gnu", isa.AVX2, _AVX2),
    "x86_64-linux-avx512": Target("x86_64-unknown-linux-gnu", isa.AVX512, _AVX512),
    "x86_64-linux-portable": Target("x86_64-unknown-linux-gnu", isa.PORTABLE, _X86),
}
