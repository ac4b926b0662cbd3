//! What is kept of each UDP flow: how many more of its datagrams may be followed, and the replies that are awaited.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{Array, LruHashMap},
};
use kptrace_ebpf::{
    event::{Datagram, lost},
    selection::FOLLOWED_SYNS,
};

use crate::{gate, kernel, record};

/// A flow may have this many datagrams followed at once, and then one in each interval.
const BURST: u32 = 8;
const INTERVAL_NS: u64 = 500_000_000;
/// After a drop of one that was not followed, the next few are, once in this time.
const AFTER_DROP: u64 = 4;
const DROP_INTERVAL_NS: u64 = 1_000_000_000;

#[map]
static FLOWS: LruHashMap<u64, Pace> = LruHashMap::with_max_entries(FOLLOWED_SYNS / 2, 0);

/// By a request's tuple, and by its client alone for a server that answers from another address.
#[map]
static AWAITED: LruHashMap<u64, Awaited> = LruHashMap::with_max_entries(2 * FOLLOWED_SYNS, 0);

/// A byte for each port that a followed request has gone to.
#[map]
static SERVER_PORTS: Array<[u8; 8]> = Array::with_max_entries(8192, 0);

#[derive(Clone, Copy)]
#[repr(C)]
struct Pace {
    /// When the next datagram may be followed.
    due: u64,
    hurried_at: u64,
    count: u32,
    /// Of those that were not followed.
    drops: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Awaited {
    latest: Request,
    requests: u32,
    replies: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Request {
    pub sequence: u32,
    pub flags: u32,
}

pub enum Reply {
    /// It answers that request, or an earlier one of the same flow.
    Awaited(Request),
    /// Its flow's followed requests have all had their replies.
    Unawaited,
    Unknown,
}

/// From the hashes of the two ends. Never 0.
#[inline(always)]
pub fn key(client: u64, server: u64) -> u64 {
    client ^ server.rotate_left(17) | 1
}

#[inline(always)]
fn pace(flow: u64) -> Option<&'static mut Pace> {
    // SAFETY: The value is plain integers. A race between CPUs costs one count, or follows one datagram more.
    FLOWS.get_ptr_mut(flow).map(|pace| unsafe { &mut *pace })
}

/// Counts the datagram if its flow has had its share for now.
#[inline(always)]
pub fn passes_over(flow: u64) -> bool {
    pace(flow).filter(|pace| kernel::now() < pace.due).map(|pace| pace.count = pace.count.wrapping_add(1)).is_some()
}

/// Takes one from the flow's share, and gives `datagram` its counts. Returns false if the kernel could not store the flow.
#[inline(always)]
pub fn admit(flow: u64, datagram: &mut Datagram) -> bool {
    let _ = FLOWS.insert(flow, Pace { due: 0, hurried_at: 0, count: 0, drops: 0 }, BPF_NOEXIST.into());
    let Some(pace) = pace(flow) else {
        record::count(lost::SYNS);
        return false;
    };
    pace.due = pace.due.max(kernel::now().saturating_sub(u64::from(BURST - 1) * INTERVAL_NS)) + INTERVAL_NS;
    pace.count = pace.count.wrapping_add(1);
    (datagram.answers, datagram.count, datagram.drops) = (0, pace.count, pace.drops);
    true
}

/// For a datagram that was not followed.
#[inline(always)]
pub fn count_drop(flow: u64) {
    let Some(pace) = pace(flow) else { return };
    pace.drops = pace.drops.wrapping_add(1);
    let now = kernel::now();
    if now.wrapping_sub(pace.hurried_at) > DROP_INTERVAL_NS {
        (pace.hurried_at, pace.due) = (now, pace.due.min(now.saturating_sub((AFTER_DROP - 1) * INTERVAL_NS)));
    }
}

#[inline(always)]
pub fn await_reply(client: u64, server: u64, server_port: u16, request: Request) {
    if let Some(ports) = SERVER_PORTS.get_ptr_mut(u32::from(server_port / 8)) {
        // SAFETY: It is a byte of the map's value, which other CPUs only ever set to the same.
        unsafe { (*ports)[usize::from(server_port % 8)] = 1 };
    }
    await_under(key(client, server), request);
    await_under(key(client, 0), request);
}

#[inline(always)]
fn await_under(key: u64, latest: Request) {
    if AWAITED.insert(key, Awaited { latest, requests: 1, replies: 0 }, BPF_NOEXIST.into()).is_ok() {
        return;
    }
    let Some(awaited) = AWAITED.get_ptr_mut(key) else { return record::count(lost::EVENTS) };
    // SAFETY: These are aligned words of the map's value. A request that went uncounted would seem to be unanswered, so
    // the addition is atomic, which `core` does not offer for this target.
    unsafe {
        (*awaited).latest = latest;
        core::arch::asm!("lock *(u32 *)({} + 0) += {}", in(reg) &raw mut (*awaited).requests, in(reg) 1u64);
    }
}

/// Whether a datagram from `server` to `client` is to be followed as a reply.
#[inline(always)]
pub fn reply(client: u64, server: u64, server_port: u16) -> Reply {
    let is_servers = |ports: &[u8; 8]| ports[usize::from(server_port % 8)] != 0;
    if !gate::has_datagrams() || !SERVER_PORTS.get(u32::from(server_port / 8)).is_some_and(is_servers) {
        return Reply::Unknown;
    }
    let exact = AWAITED.get_ptr_mut(key(client, server));
    let Some(awaited) = exact.or_else(|| AWAITED.get_ptr_mut(key(client, 0))) else { return Reply::Unknown };
    // SAFETY: The value is plain integers. A race between CPUs follows one reply more.
    let awaited = unsafe { &mut *awaited };
    let missing = awaited.requests.wrapping_sub(awaited.replies);
    if missing == 0 {
        return if exact.is_some() { Reply::Unawaited } else { Reply::Unknown };
    }
    awaited.replies = awaited.requests.wrapping_sub(missing.min(2 * BURST) - 1);
    Reply::Awaited(awaited.latest)
}
