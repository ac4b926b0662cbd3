//! Keeps unwatched traffic cheap while no attempt is open.

// Each has a section, and so a map, of its own: user space writes a whole map at a time.

/// When a SYN or a datagram was last selected.
#[unsafe(link_section = ".data.selected")]
#[unsafe(no_mangle)]
static mut SELECTED_AT: u64 = 0;

/// When a datagram was.
#[unsafe(link_section = ".data.datagram")]
#[unsafe(no_mangle)]
static mut DATAGRAM_AT: u64 = 0;

/// User space copies `SELECTED_AT` here once every attempt up to then has closed.
#[unsafe(link_section = ".data.closed")]
#[unsafe(no_mangle)]
static mut CLOSED_UP_TO: u64 = 0;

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

/// Whether a datagram has been followed since the last time that no attempt was open.
#[inline(always)]
pub fn has_datagrams() -> bool {
    // SAFETY: As above.
    unsafe { (&raw const DATAGRAM_AT).read_volatile() > (&raw const CLOSED_UP_TO).read_volatile() }
}

#[inline(always)]
pub fn wake_for_datagram(now: u64) {
    wake(now);
    // SAFETY: As above.
    unsafe { (&raw mut DATAGRAM_AT).write_volatile(now) };
}
