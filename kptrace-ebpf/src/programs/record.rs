//! Writes an event for each packet event of a followed packet, and counts those that do not fit.

use aya_ebpf::{
    macros::map,
    maps::{Array, RingBuf, ring_buf::RingBufEntry},
};
use bytemuck::Zeroable;
use kptrace_ebpf::{
    event::{Event, FailedConnect, Flow, HEADER_ROOM, conntrack, datagram_flag, kind, lost, point, selected, tunnel},
    incident,
    layout::ABSENT,
};

use crate::{
    NF_INET_PRE_ROUTING,
    admission::Key,
    connections::{self, SeenSegment},
    datagram::{self, Position},
    follow::{self, Followed},
    gate,
    kernel::{self, Buffer, Device, offset},
    parse::{Headers, Parsed},
    prefilter::{self, Opening},
};

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static LOST: Array<u64> = Array::with_max_entries(lost::KINDS, 0);

const RING_BYTES: u32 = 8 << 20;
/// Past this, the rest of the ring is kept for the SYNs that are followed already.
const RING_FULL: u64 = RING_BYTES as u64 / 8 * 7;
/// SYNs that share a sequence number stop sooner, which leaves room for real clients.
const RING_FULL_FOR_SCANS: u64 = RING_BYTES as u64 / 4;
/// So do datagrams, which leaves room for SYNs.
const RING_FULL_FOR_DATAGRAMS: u64 = RING_BYTES as u64 / 8 * 5;
const BPF_RB_AVAIL_DATA: u64 = 0;
/// It has the id and the response code. The name that is asked for comes after it.
const DNS_HEADER: u32 = 12;

/// What a probe knows of its own position.
pub struct Place {
    pub point: u8,
    pub hook: u8,
    pub namespace: u32,
    pub input: Device,
    pub output: Device,
    pub drop_location: u64,
    pub drop_reason: u32,
}

impl Place {
    #[inline(always)]
    pub fn new(point: u8, namespace: u32) -> Self {
        Self { point, hook: 0, namespace, input: Device(0), output: Device(0), drop_location: 0, drop_reason: 0 }
    }
}

#[inline(always)]
pub fn if_followed(
    buffer: Buffer,
    headers: Headers,
    (point, hook): (u8, u8),
    opening: Opening,
    place: impl Fn() -> Place,
) {
    let interest = prefilter::interest(buffer, headers, point, opening);
    let (ip_header, position) = (headers.start + interest.offset, Position::new(point, hook, opening, interest.flags));
    let datagram = match interest.may_be_datagram {
        true => datagram::follow(buffer, ip_header, position),
        false => datagram::Followed::NO,
    };
    // Old verifiers go through all that follows again for each way that leads here, unless all that it needs is forgotten.
    let segment =
        if interest.may_be_of_connection { 1 << 31 | interest.flags | u32::from(interest.offset as u16) } else { 0 };
    let mut kept = Kept { start: headers.start, length: headers.length, segment };
    if interest.may_be_handshake || datagram.is_followed() {
        let mut parsed = Parsed { datagram, ..Parsed::zeroed() };
        kernel::verifier_barrier(&mut parsed.datagram);
        kernel::verifier_barrier(&mut kept);
        if parse(kept.start, kept.length, &mut parsed) {
            kernel::verifier_barrier(&mut parsed);
            record(buffer, kept.start, kept.length, &parsed, &place());
        }
    } else if interest.may_be_of_connection {
        kernel::verifier_barrier(&mut kept);
    } else {
        return;
    }
    if matches!(point, point::RECEIVED | point::SENT | point::DROPPED) && kept.segment != 0 {
        let mut seen = SeenSegment::zeroed();
        (seen.start, seen.offset) = (kept.start, kept.segment as u16);
        seen.position =
            Position::new(point, 0, Opening::Never, kept.segment & (Position::IN_TUNNEL | Position::QUOTED));
        let what = connections::follow(buffer, &mut seen, point);
        if what != incident::kind::NONE {
            let Place { drop_location, drop_reason, .. } = place();
            connections::tell(buffer, &seen, what, drop_location, drop_reason);
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
struct Kept {
    start: u64,
    length: u32,
    /// 0, or for a segment of a connection its offset with the flags of its [`Position`].
    segment: u32,
}

#[inline(never)]
fn parse(start: u64, length: u32, parsed: &mut Parsed) -> bool {
    Headers { start, length }.parse(parsed).is_some()
}

#[inline(never)]
fn record(buffer: Buffer, start: u64, length: u32, parsed: &Parsed, place: &Place) {
    let packet = &parsed.packet;
    // Pods have no tunnels of the node's, so this is another node that shares the kernel.
    if packet.tunnel != tunnel::NONE && place.namespace != follow::node_namespace() && place.namespace != 0 {
        return;
    }
    let is_datagram = matches!(packet.kind, kind::DATAGRAM | kind::DATAGRAM_ERROR);
    if is_datagram != parsed.datagram.is_followed() {
        return;
    }
    let is_reply = match packet.kind {
        kind::DATAGRAM => parsed.datagram.slot().is_some_and(|slot| slot.datagram.flags & datagram_flag::REPLY != 0),
        kind => !matches!(kind, kind::SYN | kind::CLIENT_RESET),
    };
    let mut origin = Flow::zeroed();
    let mut state = buffer.conntrack(packet.flow.version, is_reply, &mut origin);
    if packet.tunnel != tunnel::NONE {
        // The entry is the outer packet's.
        origin.version = 0;
    }
    kernel::verifier_barrier(&mut origin);
    kernel::verifier_barrier(&mut state);
    let followed = match is_datagram {
        true => parsed.datagram.slot().map(|slot| (slot.sequence, parsed.datagram.selection())),
        false => handshake(buffer, parsed, place, state, &mut origin),
    };
    let Some((sequence, selection)) = followed else { return };

    let Some(mut entry) = reserve::<Event>() else { return };
    // SAFETY: Any bytes are an `Event`, and the reader ignores `headers` past `headers_length`.
    let event = unsafe { entry.assume_init_mut() };
    event.time = kernel::now();
    event.buffer = buffer.0;
    event.drop_location = place.drop_location;
    event.listener = if packet.kind == kind::SYN_ACK { buffer.listener() } else { 0 };
    event.namespace = place.namespace;
    event.mark = buffer.mark();
    event.sequence = sequence;
    event.drop_reason = place.drop_reason;
    place.input.describe(&mut event.input);
    place.output.describe(&mut event.output);
    event.packet = *packet;
    event.origin = origin;
    if offset!(conntrack_reply) != ABSENT && packet.kind == kind::SYN_ACK && origin.version != 0 {
        buffer.describe_server(event);
    }
    event.destination_mac = if place.point == point::DROPPED { buffer.destination_mac() } else { [0; 6] };
    event.point = place.point;
    event.hook = place.hook;
    event.conntrack = state;
    event.selected = selection;
    event.datagram = Zeroable::zeroed();
    if let Some(slot) = parsed.datagram.slot().filter(|_| parsed.datagram.is_followed()) {
        event.datagram = slot.datagram;
        event.datagram.flags |= if packet.tunnel == tunnel::NONE { buffer.conntrack_flags() } else { 0 };
    }
    kernel::verifier_barrier(&mut event.datagram);
    let has_dns_header = event.packet.kind == kind::DATAGRAM && event.datagram.flags & datagram_flag::DNS != 0;
    let end = parsed.end + if has_dns_header { DNS_HEADER } else { 0 };
    // Without the barrier the compiler checks one register and passes the helper another.
    let wanted = core::hint::black_box(end.min(length) as usize).min(HEADER_ROOM);
    event.headers_length = wanted as u32;
    kernel::copy(&mut event.headers[..wanted], start);
    entry.submit(0);
}

/// If a TCP packet is followed, its SYN's sequence number and one of [`selected`].
#[inline(always)]
fn handshake(buffer: Buffer, parsed: &Parsed, place: &Place, state: u8, origin: &mut Flow) -> Option<(u32, u8)> {
    let packet = &parsed.packet;
    let has_origin = origin.version != 0;
    // Old kernels leave no room on the stack for a second tuple, so until the packet is admitted this one is its own.
    if !has_origin {
        *origin = packet.flow;
    }
    let mut selection = selection_of(buffer, parsed, place, (state, has_origin), origin);
    kernel::verifier_barrier(&mut selection);
    kernel::verifier_barrier(origin);
    let is_selected = selection != selected::NO;
    if is_selected && !admit(parsed, origin) {
        return None;
    }
    let Followed { sequence, is_ambiguous, .. } = follow::syn_of(parsed.sequence)?;
    if !is_selected && is_ambiguous == 1 && !is_admitted(sequence, origin) {
        return None;
    }
    // Its pod and its replies know it only by the translated tuple.
    if is_selected && has_origin && !is_admitted(sequence, &packet.flow) {
        Key::new(sequence, &packet.flow).admit();
    }
    if !has_origin {
        origin.version = 0;
    }
    Some((sequence, selection))
}

/// One of [`selected`]. `flow` is the packet's tuple before any NAT, and is turned round for a SYN-ACK that is selected.
#[inline(always)]
fn selection_of(
    buffer: Buffer,
    parsed: &Parsed,
    place: &Place,
    (state, has_origin): (u8, bool),
    flow: &mut Flow,
) -> u8 {
    let (is_on_node, is_dropped) = (place.namespace == follow::node_namespace(), place.point == point::DROPPED);
    let may_open = match parsed.packet.kind {
        kind::SYN if is_on_node => has_origin || is_as_the_client_sent_it(buffer, parsed, place, state),
        // It may never leave its pod. User space knows which namespaces are pods.
        kind::SYN => is_dropped && place.namespace != 0 && buffer.is_from_own_namespace(),
        // Its SYN may have gone another way.
        kind::SYN_ACK if is_on_node && is_dropped && state == conntrack::NONE => {
            let is_alone = parsed.packet.tunnel == tunnel::NONE && follow::syn_of(parsed.sequence).is_none();
            core::mem::swap(&mut flow.source, &mut flow.destination);
            core::mem::swap(&mut flow.source_port, &mut flow.destination_port);
            is_alone && buffer.is_on_input_device()
        }
        _ => false,
    };
    match if may_open { follow::selection_of(flow) & !selected::DNS } else { selected::NO } {
        selected::IF_FAILING if !is_on_node || parsed.packet.kind != kind::SYN => selected::NO,
        selection => selection,
    }
}

/// Counts the record as lost if there is no room for it.
#[inline(always)]
pub fn reserve<T: 'static>() -> Option<RingBufEntry<T>> {
    let entry = EVENTS.reserve::<T>(0);
    if entry.is_none() {
        count(lost::EVENTS);
    }
    entry
}

/// A client that tries again without a pause must not crowd out the packets.
#[inline(always)]
pub fn failed_connect(failed: &FailedConnect) {
    if EVENTS.query(BPF_RB_AVAIL_DATA) > RING_FULL_FOR_SCANS || EVENTS.output::<FailedConnect>(failed, 0).is_err() {
        count(lost::SYNS);
    }
}

/// Counts the datagram as lost if the reader is too far behind.
#[inline(always)]
pub fn has_room_for_datagram() -> bool {
    let has_room = EVENTS.query(BPF_RB_AVAIL_DATA) <= RING_FULL_FOR_DATAGRAMS;
    if !has_room {
        count(lost::SYNS);
    }
    has_room
}

/// Starts to follow a selected SYN, or counts it as lost if the reader is too far behind.
#[inline(always)]
fn admit(parsed: &Parsed, flow: &Flow) -> bool {
    let now = kernel::now();
    let key = Key::new(parsed.sequence, flow);
    let first = follow::syn_of(parsed.sequence).filter(|first| first.sequence == parsed.sequence);
    if first.is_some_and(|first| first.is_established == 1) {
        follow::mark_established(parsed.sequence, false);
    }
    if !(first.is_some() && key.is_admitted()) {
        if key.was_just_turned_away(now) {
            return false;
        }
        let limit = match first {
            None => RING_FULL,
            Some(first) if first.tag == key.tag() => RING_BYTES.into(),
            Some(_) => RING_FULL_FOR_SCANS,
        };
        let is_stored =
            || (first.is_some() || follow::remember(parsed.sequence, key.tag(), parsed.data_length)) && key.admit();
        if EVENTS.query(BPF_RB_AVAIL_DATA) > limit || !is_stored() {
            key.turn_away(now);
            follow::mark_ambiguous(parsed.sequence);
            count(lost::SYNS);
            return false;
        }
    }
    gate::wake(now);
    true
}

#[inline(always)]
fn is_admitted(sequence: u32, flow: &Flow) -> bool {
    Key::new(sequence, flow).is_admitted()
}

/// Whether the packet's own tuple is the one that the client asked for, with no NAT applied yet.
#[inline(always)]
fn is_as_the_client_sent_it(buffer: Buffer, parsed: &Parsed, place: &Place, state: u8) -> bool {
    let is_bare = parsed.packet.tunnel == tunnel::NONE;
    matches!(state, conntrack::NONE | conntrack::UNTRACKED)
        && match place.point {
            point::RECEIVED => true,
            point::HOOK_ENTERED if place.hook == NF_INET_PRE_ROUTING => is_bare,
            _ => is_bare && buffer.is_locally_made(),
        }
}

#[inline(always)]
pub fn count(what: u32) {
    if let Some(count) = LOST.get_ptr_mut(what) {
        // SAFETY: The map's value is an aligned `u64`. `core` has no atomic add for this target.
        unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) count, in(reg) 1u64) };
    }
}
