//! Decides which selected SYNs are followed while the reader is behind.
//!
//! A scanner may give all its SYNs one sequence number, so a SYN is known here by that number and both its ends.

use aya_ebpf::{macros::map, maps::LruHashMap};
use kptrace_ebpf::{Address, event::Flow, selection::FOLLOWED_SYNS};

/// The SYNs that are followed, under each tuple that they have had.
#[map]
static ADMITTED: LruHashMap<Key, u8> = LruHashMap::with_max_entries(FOLLOWED_SYNS, 0);

/// When each SYN was turned away, so that its later packet events are too, and it is counted once.
#[map]
static TURNED_AWAY: LruHashMap<Key, u64> = LruHashMap::with_max_entries(8192, 0);

/// Longer than a packet takes through a node, and shorter than any TCP waits to send again.
const TRANSIT_NS: u64 = 50_000_000;

/// The same for a SYN and for its replies.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Key(u64);

impl Key {
    #[inline(always)]
    pub fn new(sequence: u32, flow: &Flow) -> Self {
        let ends = hash(&flow.source, flow.source_port).wrapping_add(hash(&flow.destination, flow.destination_port));
        Self(mix(ends, sequence))
    }

    /// Tells a SYN that comes again from a scanner's next, even once its key has made way for newer ones.
    #[inline(always)]
    pub fn tag(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub fn is_admitted(self) -> bool {
        ADMITTED.get_ptr(self).is_some()
    }

    /// Returns false if the kernel could not store it.
    #[inline(always)]
    pub fn admit(self) -> bool {
        ADMITTED.insert(self, 0, 0).is_ok()
    }

    #[inline(always)]
    pub fn was_just_turned_away(self, now: u64) -> bool {
        // SAFETY: The value is a plain integer, copied at once.
        unsafe { TURNED_AWAY.get(self) }.is_some_and(|at| now.wrapping_sub(*at) < TRANSIT_NS)
    }

    #[inline(always)]
    pub fn turn_away(self, now: u64) {
        // If this fails, the SYN is judged again at its next packet event.
        let _ = TURNED_AWAY.insert(self, now, 0);
    }
}

#[inline(always)]
fn hash(address: &Address, port: u16) -> u64 {
    let [a, b, c, d]: [u32; 4] = bytemuck::cast(*address);
    mix(mix(mix(mix(u64::from(port) << 32, a), b), c), d)
}

#[inline(always)]
pub fn mix(state: u64, word: u32) -> u64 {
    let product = (state ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}
