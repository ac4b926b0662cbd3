//! What the static binary replaces of musl. With musl's own allocator, and its copying and comparing of a few bytes,
//! an attempt takes more than twice as long.

use std::arch::asm;

#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Otherwise what the start needed stays with a watch that is idle.
#[cfg(target_env = "musl")]
pub fn return_freed_memory_at_once() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
}

// musl's copying is quick on aarch64.
#[cfg(all(target_env = "musl", target_arch = "x86_64"))]
std::arch::global_asm!(
    ".globl memcpy, memmove, memcmp, bcmp",
    "memcpy:",
    "memmove: jmp {copy}",
    "memcmp:",
    "bcmp: jmp {compare}",
    copy = sym copy,
    compare = sym compare,
);

/// As `memmove`. Every block is read before it can have been overwritten.
#[cfg_attr(not(any(target_arch = "x86_64", test)), allow(dead_code))]
unsafe extern "C" fn copy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    type Block = [u128; 2];
    const BLOCK: usize = size_of::<Block>();
    // SAFETY: The caller vouches for both ranges, and each access is inside them.
    unsafe {
        match length {
            0 => {}
            1 => *to = *from,
            2..4 => both_ends::<u16>(to, from, length),
            4..8 => both_ends::<u32>(to, from, length),
            8..16 => both_ends::<u64>(to, from, length),
            16..32 => both_ends::<u128>(to, from, length),
            32..=64 => both_ends::<Block>(to, from, length),
            _ => {
                let read = |at: usize| from.add(at).cast::<Block>().read_unaligned();
                let write = |at: usize, block| {
                    to.add(at).cast::<Block>().write_unaligned(block);
                    // The compiler must not turn the loop into a call to this function.
                    asm!("", options(nostack, preserves_flags));
                };
                let last = length - BLOCK;
                let (first_block, last_block) = (read(0), read(last));
                match to.addr().wrapping_sub(from.addr()) >= length {
                    true => (1..=(last - 1) / BLOCK).for_each(|index| write(index * BLOCK, read(index * BLOCK))),
                    false => (1..=(last - 1) / BLOCK).rev().for_each(|index| write(index * BLOCK, read(index * BLOCK))),
                }
                write(0, first_block);
                write(last, last_block);
            }
        }
    }
    to
}

/// `length` must be from one to two times the size of `T`.
#[inline(always)]
unsafe fn both_ends<T>(to: *mut u8, from: *const u8, length: usize) {
    let last = length - size_of::<T>();
    // SAFETY: As above.
    unsafe {
        let (start, end) = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
        to.cast::<T>().write_unaligned(start);
        to.add(last).cast::<T>().write_unaligned(end);
    }
}

/// As `memcmp`.
#[cfg_attr(not(any(target_arch = "x86_64", test)), allow(dead_code))]
unsafe extern "C" fn compare(one: *const u8, other: *const u8, length: usize) -> i32 {
    let mut at = 0;
    // SAFETY: The caller vouches for both ranges, and each read is inside them.
    unsafe {
        let word = |start: *const u8, at| start.add(at).cast::<u64>().read_unaligned();
        while at + 8 <= length && word(one, at) == word(other, at) {
            at += 8;
        }
        while at < length && *one.add(at) == *other.add(at) {
            at += 1;
        }
        if at == length { 0 } else { i32::from(*one.add(at)) - i32::from(*other.add(at)) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_at_every_overlap() {
        let original: Vec<u8> = (0..=255).chain((0..=255).rev().map(|byte| byte ^ 0x55)).collect();
        for (length, to) in (0..170).flat_map(|length| (0..340).map(move |to| (length, to))) {
            let (mut expected, mut bytes) = (original.clone(), original.clone());
            expected.copy_within(170..170 + length, to);
            let start = bytes.as_mut_ptr();
            // SAFETY: Both ranges end before 512.
            unsafe { super::copy(start.add(to), start.add(170), length) };
            assert!(bytes == expected, "{length} bytes to {to}");
        }
    }

    #[test]
    fn the_first_difference_decides() {
        for (length, place) in (0..40).flat_map(|length| (0..40).map(move |place| (length, place))) {
            let (one, mut other) = ([7u8; 41], [7; 41]);
            (other[place], other[place + 1]) = (200, 0);
            // SAFETY: Both have more than `length` bytes.
            let found = unsafe { super::compare(one.as_ptr(), other.as_ptr(), length) };
            assert_eq!(found.cmp(&0), one[..length].cmp(&other[..length]));
        }
    }
}
