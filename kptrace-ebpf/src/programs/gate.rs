//! Keeps unwatched traffic cheap, and a flood from crowding out the SYNs that are followed already.

use aya_ebpf::{macros::map, maps::PerCpuArray};

// Each has a section, and so a map, of its own: user space writes a whole map at a time.

/// When a SYN was last selected.
#[unsafe(link_section = ".data.selected")]
#[unsafe(no_mangle)]
static mut SELECTED_AT: u64 = 0;

/// User space copies `SELECTED_AT` here once every attempt up to then has closed.
#[unsafe(link_section = ".data.closed")]
#[unsafe(no_mangle)]
static mut CLOSED_UP_TO: u64 = 0;

/// The last SYN that was turned away on this CPU, and when.
#[map]
static TURNED_AWAY: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

/// Longer than a packet takes through a node, and shorter than any TCP waits to send again.
const TRANSIT_NS: u64 = 50_000_000;

/// Whether no attempt is open, so that only a place where a SYN can first appear needs to look.
#[inline(always)]
pub fn is_idle() -> bool {
    // SAFETY: Both are aligned words, which other CPUs only ever replace whole.
    unsafe { (&raw const SELECTED_AT).read_volatile() == (&raw const CLOSED_UP_TO).read_volatile() }
}

#[inline(always)]
pub fn wake(now: u64) {
    // SAFETY: As above.
    unsafe { (&raw mut SELECTED_AT).write_volatile(now) };
}

/// Whether this is a later packet event of a SYN that has been turned away, and counted.
#[inline(always)]
pub fn was_turned_away(syn: u64, now: u64) -> bool {
    TURNED_AWAY.get(0).is_some_and(|&[last, at]| last == syn && now.wrapping_sub(at) < TRANSIT_NS)
}

#[inline(always)]
pub fn turn_away(syn: u64, now: u64) {
    if let Some(last) = TURNED_AWAY.get_ptr_mut(0) {
        // SAFETY: The value is this CPU's own.
        unsafe { last.write([syn, now]) };
    }
}
