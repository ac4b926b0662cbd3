//! Two ways to read a packet's first words: in place where the kernel allows it, else from a copy.

use kptrace_ebpf::layout::{ABSENT, CAST_HELPER};

use crate::kernel::{self, offset};

/// The 56 bytes at an address, as they lie in memory. What cannot be read is zeros.
pub trait Words {
    fn at(address: u64) -> Self;

    /// `index` must be a constant.
    fn word(&self, index: usize) -> u32;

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
}

impl Words for InPlace {
    #[inline(always)]
    fn at(address: u64) -> Self {
        // SAFETY: In BPF a function's address is a helper's number, and the loader provides this one.
        let cast: extern "C" fn(u64, u32) -> *const u32 = unsafe { core::mem::transmute(CAST_HELPER as usize) };
        Self(cast(address, offset!(words_type)))
    }

    #[inline(always)]
    fn word(&self, index: usize) -> u32 {
        // SAFETY: The kernel guards each load through a cast pointer, and gives 0 on a fault.
        unsafe { self.0.add(index).read_volatile() }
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
}
