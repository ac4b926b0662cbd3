//! Keeps each selected TCP connection after its handshake, and writes an incident when something happens to it.
//!
//! A segment is followed once, where the node first sees it: as it arrives, or as it leaves if the node made it. Only
//! conntrack tells which end is the client, so a connection is learned where a segment leaves or is dropped.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::map,
    maps::{Array, HashMap},
};
use bytemuck::Zeroable;
use kptrace_ebpf::{
    event::{Flow, conntrack, lost, point, selected},
    incident::{CLIENT, Connection, HEADER_ROOM, Incident, MAX_CONNECTIONS, SERVER, flag, kind},
};

use crate::{
    datagram::Position,
    follow,
    kernel::{self, Buffer},
    parse::{ACK, FIN, RST, SYN},
    progress, record,
    segment::{self, Segment},
    words::InPlace,
};

/// So many drops and ICMP errors of one connection are told in so many ticks.
const DROPS_TOLD: u8 = 6;
const DROP_INTERVAL: u32 = 190;

/// By the key of the tuple that the client asked for.
#[map]
static CONNECTIONS: HashMap<u64, Connection> = HashMap::with_max_entries(MAX_CONNECTIONS, BPF_F_NO_PREALLOC);

/// By the key of a translated tuple.
#[map]
static ALIASES: HashMap<u64, Alias> = HashMap::with_max_entries(MAX_CONNECTIONS, BPF_F_NO_PREALLOC);

/// A byte for each port that a connection has gone to after translation.
#[map]
static TARGET_PORTS: Array<[u8; 8]> = Array::with_max_entries(8192, 0);

/// A connection is too large to be made on the stack.
#[map]
static BLANK: Array<Connection> = Array::with_max_entries(1, 0);

#[derive(Clone, Copy)]
#[repr(C)]
struct Alias {
    key: u64,
    /// The hash of the client's end, as translated.
    client: u64,
}

/// A segment at one place, and what has been found out about it.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
pub struct SeenSegment {
    segment: Segment,
    key: u64,
    /// The address of the packet's first IP header, and how far after that the segment's is.
    pub start: u64,
    pub offset: u16,
    sender: u8,
    /// 1 if it has the translated tuple.
    is_translated: u8,
    pub position: Position,
}

#[inline(always)]
fn is_target_port(port: u16) -> bool {
    TARGET_PORTS.get(u32::from(port / 8)).is_some_and(|ports| ports[usize::from(port % 8)] != 0)
}

/// The hot path. `ports` are the segment's, source first.
#[inline(always)]
pub fn may_be_selected(buffer: Buffer, point: u8, ports: u32, is_reset: bool) -> bool {
    let (source, destination) = ((ports >> 16) as u16, ports as u16);
    match point {
        point::RECEIVED => follow::may_select(destination) || is_target_port(source),
        // The node's reset may be the reply in an entry that a stray segment has made.
        point::SENT if buffer.is_established() && !is_reset => follow::may_select(buffer.original_port()),
        _ => {
            follow::may_select(buffer.original_port())
                || follow::may_select(destination)
                || follow::may_select(source)
                || is_target_port(source)
                || is_target_port(destination)
        }
    }
}

/// Returns one of [`kind`], for [`tell`].
#[inline(always)]
pub fn follow(buffer: Buffer, at: &mut SeenSegment, point: u8) -> u8 {
    let is_counted = match point {
        // A bridge hands a packet up again, and the loopback device hands back what was sent.
        point::RECEIVED => buffer.is_locally_made() && buffer.is_on_node() && !buffer.is_on_loopback(),
        point::SENT => buffer.is_on_node(),
        _ => true,
    };
    if !is_counted || !segment::read(at.start + u64::from(at.offset), &mut at.segment) {
        return kind::NONE;
    }
    forget(at);
    let mut is_known = find(at);
    forget(at);
    let has_new_entry = point != point::RECEIVED && at.offset == 0 && buffer.has_new_entry();
    let is_opening = at.segment.flags & SYN != 0 && !at.position.has(Position::QUOTED);
    if point != point::RECEIVED && !at.position.has(Position::IN_TUNNEL) && (!is_known || has_new_entry || is_opening) {
        is_known |= learn(buffer, at);
    }
    if !is_known {
        return kind::NONE;
    }
    forget(at);
    judge(buffer, at)
}

/// A barrier for the verifiers that need one, since this is the way of each selected segment.
#[inline(always)]
fn forget(at: &mut SeenSegment) {
    if !InPlace::is_allowed() {
        kernel::verifier_barrier(at);
    }
}

#[inline(always)]
fn connection(at: &SeenSegment) -> Option<&'static mut Connection> {
    // SAFETY: The value is plain integers. A race between CPUs costs one update, which the next segment makes up for.
    CONNECTIONS.get_ptr_mut(at.key).map(|connection| unsafe { &mut *connection })
}

/// By the segment's own tuple.
#[inline(never)]
fn find(at: &mut SeenSegment) -> bool {
    at.key = segment::key(at.segment.source, at.segment.destination);
    let client = match connection(at) {
        Some(connection) => connection.client,
        None => {
            // SAFETY: The value is plain integers, copied at once.
            let Some(&Alias { key, client }) = (unsafe { ALIASES.get(at.key) }) else { return false };
            (at.key, at.is_translated) = (key, 1);
            client
        }
    };
    at.sender = if client == at.segment.source { CLIENT } else { SERVER };
    true
}

/// Finds the connection by its conntrack entry, and starts to follow it if it is selected.
#[inline(never)]
fn learn(buffer: Buffer, at: &mut SeenSegment) -> bool {
    let (mut flow, mut ends) = (Flow::zeroed(), [0; 2]);
    let (flags, is_quoted) = (at.segment.flags, at.position.has(Position::QUOTED));
    let is_handshake = flags & SYN != 0 && !is_quoted;
    let is_reply = match buffer.entry_tuple(false, at.start, &mut flow) {
        // An ICMP error travels the other way from the segment that it quotes.
        true => buffer.is_conntrack_reply() != is_quoted,
        // Without an entry, only a SYN-ACK and a segment that the node turns away show which end is the server.
        false if is_handshake && flags & ACK != 0 || !is_quoted && at.position.point() == point::DROPPED => {
            segment::tuple(at.start, is_handshake, &mut flow);
            is_handshake
        }
        false => return false,
    };
    kernel::verifier_barrier(&mut flow);
    segment::ends(&flow, &mut ends);
    kernel::verifier_barrier(&mut ends);
    let key = segment::key(ends[0], ends[1]);
    // Nothing but a reset would end a connection whose SYN is only passed on, or that is learned from its last packets.
    let may_begin = match is_handshake {
        true => at.position.point() == point::SENT && (flags & ACK != 0 || buffer.is_locally_made()),
        false => !is_quoted && flags & (FIN | RST) == 0 && (at.segment.length != 0 || at.segment.window == 0),
    };
    let sequence = if flags & ACK == 0 { at.segment.sequence } else { at.segment.acknowledged.wrapping_sub(1) };
    let is_on_node = buffer.namespace() == follow::node_namespace();
    // SAFETY: The value is plain integers, read at once.
    let is_new = match unsafe { CONNECTIONS.get(key) } {
        Some(old) => may_begin && is_handshake && old.sequence != sequence,
        None if may_begin => true,
        None => return false,
    };
    if is_new && !(is_on_node && begin(key, &flow, is_handshake)) {
        return false;
    }
    (at.key, at.sender) = (key, if is_reply { SERVER } else { CLIENT });
    let Some(connection) = connection(at) else { return false };
    if is_new {
        (connection.client, connection.sequence) = (ends[0], sequence);
    }
    if is_on_node && (is_new || buffer.has_new_entry()) {
        buffer.entry_tuple(true, at.start, &mut connection.translated);
        alias(key, connection);
    }
    true
}

#[inline(never)]
fn begin(key: u64, flow: &Flow, is_handshake: bool) -> bool {
    let selection = follow::selection_of(flow) & !selected::DNS;
    let Some(blank) = BLANK.get(0).filter(|_| selection != selected::NO) else { return false };
    end(key);
    let _ = CONNECTIONS.insert(key, blank, BPF_NOEXIST.into());
    let Some(connection) = CONNECTIONS.get_ptr_mut(key) else {
        // Any other connection comes here with each of its segments.
        if is_handshake {
            record::count(lost::CONNECTIONS);
        }
        return false;
    };
    // SAFETY: As in `connection`.
    let connection = unsafe { &mut *connection };
    (connection.original, connection.translated) = (*flow, *flow);
    (connection.selected, connection.first_seen) = (selection, progress::ticks());
    connection.flags = if is_handshake { flag::HANDSHAKE_SEEN } else { flag::ESTABLISHED };
    true
}

/// Has the connection found by its translated tuple too.
#[inline(always)]
fn alias(key: u64, connection: &mut Connection) {
    let port = connection.translated.destination_port;
    if let Some(ports) = TARGET_PORTS.get_ptr_mut(u32::from(port / 8)) {
        // SAFETY: It is a byte of the map's value, which other CPUs only ever set to the same.
        unsafe { (*ports)[usize::from(port % 8)] = 1 };
    }
    let mut ends = [0; 2];
    segment::ends(&connection.translated, &mut ends);
    let alias = segment::key(ends[0], ends[1]);
    if connection.alias != 0 {
        let _ = ALIASES.remove(connection.alias);
    }
    connection.alias = if alias == key { 0 } else { alias };
    if alias != key {
        let _ = ALIASES.insert(alias, Alias { key, client: ends[0] }, 0);
    }
}

#[inline(always)]
fn end(key: u64) {
    // SAFETY: The value is plain integers, read at once.
    if let Some(alias) = unsafe { CONNECTIONS.get(key) }.map(|connection| connection.alias) {
        let _ = ALIASES.remove(alias);
        let _ = CONNECTIONS.remove(key);
    }
}

#[inline(never)]
fn judge(buffer: Buffer, at: &SeenSegment) -> u8 {
    let Some(connection) = connection(at) else { return kind::NONE };
    let (point, flags) = (at.position.point(), at.segment.flags);
    if at.position.has(Position::QUOTED) {
        return limited(connection, kind::ICMP_ERROR);
    }
    if point == point::DROPPED {
        return if flags & (SYN | RST) == 0 { limited(connection, kind::DROP) } else { kind::NONE };
    }
    let is_first_sight = point == point::RECEIVED || buffer.is_locally_made();
    if flags & RST != 0 {
        return if is_first_sight { kind::RESET } else { kind::NONE };
    }
    if flags & SYN == 0 && connection.flags & flag::ESTABLISHED == 0 {
        connection.flags |= flag::ESTABLISHED;
        follow::mark_established(connection.sequence, at.sender == CLIENT);
    }
    let [client, server] = &mut connection.senders;
    let (own, peer) = if at.sender == CLIENT { (client, server) } else { (server, client) };
    let mut what = kind::NONE;
    if is_first_sight || own.time_to_live == 0 {
        let of_own = progress::send(own, &at.segment, peer.time_to_live != 0);
        let of_peer = progress::acknowledge(peer, &at.segment);
        // A segment that is passed on has lost one from its time to live.
        own.time_to_live += u8::from(!is_first_sight);
        what = if of_peer == kind::NONE { of_own } else { of_peer };
        if what == kind::NONE && flags & FIN != 0 && peer.has_finished == 1 {
            end(at.key);
            return kind::NONE;
        }
    } else if progress::was_just_told(own, &at.segment) {
        what = kind::RETRANSMISSION;
    }
    if point != point::SENT || flags & SYN != 0 || what != kind::NONE {
        return what;
    }
    let is_untranslated = connection.alias != 0 && (at.sender == CLIENT) == (at.is_translated == 0);
    match (buffer.has_new_entry(), buffer.has_conntrack()) {
        (true, _) => limited(connection, kind::NEW_ENTRY),
        (_, false) if is_untranslated => limited(connection, kind::UNTRANSLATED),
        _ => kind::NONE,
    }
}

#[inline(always)]
fn limited(connection: &mut Connection, what: u8) -> u8 {
    let now = progress::ticks();
    if now.wrapping_sub(connection.drops_since) > DROP_INTERVAL {
        (connection.drops_since, connection.drops_told) = (now, 0);
    }
    if connection.drops_told == DROPS_TOLD {
        return kind::NONE;
    }
    connection.drops_told += 1;
    what
}

/// Writes the incident, and forgets a connection that it ends.
#[inline(never)]
pub fn tell(buffer: Buffer, at: &SeenSegment, what: u8, drop_location: u64, drop_reason: u32) {
    let Some(connection) = connection(at) else { return };
    let (point, flags) = (at.position.point(), connection.flags);
    // What ends a handshake is told as part of that.
    if flags & flag::ESTABLISHED != 0
        && let Some(mut entry) = record::reserve::<Incident>()
    {
        // SAFETY: Any bytes are an `Incident`, and the reader ignores `headers` past `headers_length`.
        let incident = unsafe { entry.assume_init_mut() };
        (incident.time, incident.drop_location, incident.drop_reason) = (kernel::now(), drop_location, drop_reason);
        kernel::copy(bytemuck::bytes_of_mut(&mut incident.connection), core::ptr::from_ref(connection) as u64);
        buffer.device().describe(&mut incident.device);
        (incident.input_index, incident.namespace, incident.mark) =
            (buffer.input_index(), buffer.namespace(), buffer.mark());
        (incident.offset, incident.kind, incident.point, incident.sender) = (at.offset, what, point, at.sender);
        incident.conntrack = match buffer.has_new_entry() {
            true => conntrack::NEW,
            false => buffer.conntrack_state(),
        };
        // An ICMP error need only quote eight bytes of TCP.
        let quoted = if connection.original.version == 4 { 28 } else { 48 };
        let own = if what == kind::ICMP_ERROR { quoted } else { at.segment.size - at.segment.length };
        // Without the barrier the compiler checks one register and passes the helper another.
        let wanted = core::hint::black_box(usize::from(at.offset) + usize::from(own)).min(HEADER_ROOM);
        incident.headers_length = wanted as u16;
        kernel::copy(&mut incident.headers[..wanted], at.start);
        entry.submit(0);
    }
    if what == kind::RESET && point == point::SENT && at.segment.flags & ACK == 0 && flags & flag::ESTABLISHED != 0 {
        connection.flags |= flag::RESET_BY_NODE;
    } else if what == kind::RESET || flags & flag::RESET_BY_NODE != 0 {
        end(at.key);
    }
}
