//! Stand-ins for kernel addresses. One real address would give away the kernel's layout, so none
//! leaves the probes, and knowing the address behind one stand-in tells nothing about another.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use model::event::CodeLocation;

/// The kernel drops handshake packets in a few dozen places at most.
static LOCATIONS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Counted from 1, in the order in which they are first seen.
pub fn code_location(address: u64) -> CodeLocation {
    let mut known = locations();
    let index = known.iter().position(|known| *known == address).unwrap_or_else(|| {
        known.push(address);
        known.len() - 1
    });
    CodeLocation(index as u64 + 1)
}

pub fn address_of(location: CodeLocation) -> Option<u64> {
    locations().get(usize::try_from(location.0).ok()?.checked_sub(1)?).copied()
}

/// A hash whose key never leaves this process.
pub fn buffer_id(address: u64) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(address)
}

fn locations() -> MutexGuard<'static, Vec<u64>> {
    LOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: u64 = 0xffff_ffff_8100_0000;

    #[test]
    fn a_location_is_a_small_number_that_only_this_process_can_resolve() {
        let [first, second] = [TEXT, TEXT + 0x4000_0000].map(code_location);
        assert!(first != second && first.0.max(second.0) < 1 << 20);
        assert_eq!((code_location(TEXT), address_of(second)), (first, Some(TEXT + 0x4000_0000)));
        assert_eq!(address_of(CodeLocation(0)), None);
    }

    #[test]
    fn two_buffers_ids_do_not_show_how_far_apart_they_are() {
        let (first, second) = (buffer_id(TEXT), buffer_id(TEXT + 0x100));
        assert_eq!(buffer_id(TEXT), first);
        assert!(first ^ second != 0x100 && second.wrapping_sub(first) != 0x100);
    }
}
