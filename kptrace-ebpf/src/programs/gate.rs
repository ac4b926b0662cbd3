//! Keeps unwatched traffic cheap while no attempt is open.

// Each has a section, and so a map, of its own: user space writes a whole map at a time.

/// When a SYN was last selected.
#[unsafe(link_section = ".data.selected")]
#[unsafe(no_mangle)]
static mut SELECTED_AT: u64 = 0;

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
