//! Two ways to read a packet's first words: in place where the kernel allows it, else from a copy.

use core::arch::asm;

use kptrace_ebpf::layout::{ABSENT, CAST_HELPER};

use crate::kernel::{self, offset};

/// The 56 bytes at an address, as they lie in memory. What cannot be read is zeros.
pub trait Words {
    fn at(address: u64) -> Self;

    /// `index` must be a constant.
    fn word(&self, index: usize) -> u32;

    /// The four words from `index` on, which must be a constant of at most 10. `address` is that of `self`.
    fn from(&self, address: u64, index: usize) -> Self;

    #[inline(always)]
    fn byte(&self, index: usize) -> u8 {
        self.word(index / 4).to_ne_bytes()[index % 4]
    }
}

/// Plain loads. The helper that copies is several calls deep, and costs more than all the rest of a probe.
pub struct InPlace(*const u32);

impl InPlace {
    #[inline(always)]
    pub fn is_allowed() -> bool {
        offset!(words_type) != ABSENT
    }

    #[inline(always)]
    fn load<const OFFSET: usize>(&self) -> u32 {
        let word: u64;
        // SAFETY: The kernel guards each load through a cast pointer, and gives 0 on a fault.
        unsafe {
            asm!("{} = *(u32 *)({} + {})", lateout(reg) word, in(reg) self.0, const OFFSET, options(pure, readonly));
            core::hint::assert_unchecked(word <= u32::MAX.into());
        }
        word as u32
    }
}

impl Words for InPlace {
    #[inline(always)]
    fn at(address: u64) -> Self {
        // SAFETY: In BPF a function's address is a helper's number, and the loader provides this one.
        let cast: extern "C" fn(u64, u32) -> *const u32 = unsafe { core::mem::transmute(CAST_HELPER as usize) };
        Self(cast(address, offset!(words_type)))
    }

    /// The compiler would merge two plain loads into one whose offset varies, for which a verifier starts again.
    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        macro_rules! load {
            ($($index:literal)*) => {
                match index {
                    $($index => self.load::<{ $index * 4 }>(),)*
                    _ => 0,
                }
            };
        }
        load!(0 1 2 3 4 5 6 7 8 9 10 11 12 13)
    }

    #[inline(always)]
    fn from(&self, address: u64, index: usize) -> Self {
        Self::at(address + index as u64 * 4)
    }
}

pub struct Copied([u32; 14]);

impl Words for Copied {
    #[inline(always)]
    fn at(address: u64) -> Self {
        Self(kernel::read(address, 0))
    }

    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        self.0[index]
    }

    #[inline(always)]
    fn from(&self, _: u64, index: usize) -> Self {
        Self(core::array::from_fn(|at| if at < 4 { self.0[index + at] } else { 0 }))
    }
}
