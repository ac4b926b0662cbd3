//! Decides which UDP datagrams are followed, and knows them again at each later probe.
//!
//! A datagram has no number that survives NAT, so it is known by its buffer. Of a fast flow only a few are
//! followed. The rest take the short way through [`follow`], which parses nothing and writes no event.

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray},
};
use bytemuck::Zeroable;
use kptrace_ebpf::event::{Datagram, Flow, conntrack, datagram_flag, point, selected};

use crate::{
    NF_INET_POST_ROUTING,
    admission::mix,
    flows::{self, Reply},
    follow, gate,
    kernel::{self, Buffer},
    parse::{IPV6_FRAGMENT, UDP},
    prefilter::Opening,
    record,
    words::{Copied, InPlace, Words},
};

const SLOTS: u32 = 1 << 14;
const DNS_PORT: u16 = 53;

/// The selected datagrams that were seen last, by their buffers.
#[map]
static IN_FLIGHT: Array<Slot> = Array::with_max_entries(SLOTS, 0);

/// The slot of the datagram that this CPU saw last, or [`SLOTS`] if that one was not selected.
#[map]
static LATEST: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slot {
    /// 0 if the slot is free.
    identity: u64,
    /// The hash of its tuple when it was last seen.
    tuple: u64,
    /// Where it was first seen. What is seen there again is the flow's next datagram, in the same buffer.
    first_spot: u64,
    /// For a request, its flow's key.
    flow: u64,
    /// 0 if it is not followed.
    pub sequence: u32,
    fingerprint: u32,
    last_point: u32,
    /// 1 once a device has received it.
    has_arrived: u32,
    pub datagram: Datagram,
}

/// Where a probe is, and how it has found the packet.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(transparent)]
pub struct Position(u32);

impl Position {
    pub const IN_TUNNEL: u32 = 1 << 24;
    pub const QUOTED: u32 = 1 << 25;

    #[inline(always)]
    pub fn new(point: u8, hook: u8, opening: Opening, flags: u32) -> Self {
        Self(u32::from(point) | u32::from(hook) << 8 | u32::from(opening != Opening::Never) << 16 | flags)
    }

    #[inline(always)]
    pub fn point(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    fn may_open(self) -> bool {
        self.0 & 1 << 16 != 0
    }

    #[inline(always)]
    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    fn is_at_device(self) -> bool {
        matches!(self.point(), point::RECEIVED | point::SENT)
    }

    /// Conntrack confirms an entry after this, and only then is the translated tuple this flow's alone.
    #[inline(always)]
    fn is_before_confirmation(self) -> bool {
        self.0 as u16 == u16::from(point::HOOK_PASSED) | u16::from(NF_INET_POST_ROUTING) << 8
    }
}

/// 0 for a datagram that is not followed. Else its slot, and whether this is where it was selected.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(transparent)]
pub struct Followed(u32);

impl Followed {
    pub const NO: Self = Self(0);

    #[inline(always)]
    fn new(index: u32, selection: u8) -> Self {
        Self(1 << 31 | u32::from(selection) << 16 | index)
    }

    #[inline(always)]
    pub fn is_followed(self) -> bool {
        self.0 != 0
    }

    /// One of [`selected`].
    #[inline(always)]
    pub fn selection(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline(always)]
    pub fn slot(self) -> Option<&'static Slot> {
        IN_FLIGHT.get(self.0 % SLOTS)
    }
}

/// What the IP and UDP headers say.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// The hashes of the two addresses, each with its port.
    source: u64,
    destination: u64,
    /// The UDP length, with IPv4's identification or the end of IPv6's flow label. NAT changes neither.
    fingerprint: u32,
    source_port: u16,
    destination_port: u16,
    version: u16,
    /// Fragments and the datagram that they make up have different buffers, so this one is known by its fingerprint alone.
    may_be_fragmented: u16,
    flags: u32,
}

impl Header {
    #[inline(always)]
    fn read(words: &impl Words) -> Option<Self> {
        let word = |index| u32::from_be(words.word(index));
        let (source, destination, id, ports, length, is_fragment, is_large);
        let version = words.byte(0) >> 4;
        if words.byte(0) == 0x45 && words.byte(9) == UDP && word(1) & 0x1fff == 0 {
            (source, destination) = (mix(0, words.word(3)), mix(0, words.word(4)));
            (id, ports, length, is_fragment) = (word(1) >> 16, word(5), word(6) >> 16, word(1) & 0x2000 != 0);
            is_large = id != 0 && length > 1200;
        } else if version == 6 {
            (ports, length, is_fragment) = match words.byte(6) {
                UDP => (word(10), word(11) >> 16, false),
                IPV6_FRAGMENT if words.byte(40) == UDP && word(10) & 0xfff8 == 0 => {
                    (word(12), word(13) >> 16, word(10) & 1 != 0)
                }
                _ => return None,
            };
            let hash = |a, b, c, d| mix(mix(mix(mix(0, words.word(a)), words.word(b)), words.word(c)), words.word(d));
            (source, destination, id, is_large) = (hash(2, 3, 4, 5), hash(6, 7, 8, 9), word(0) & 0xffff, length > 1232);
        } else {
            return None;
        }
        Some(Self {
            source: mix(source, ports >> 16),
            destination: mix(destination, ports & 0xffff),
            fingerprint: id << 16 | length,
            source_port: (ports >> 16) as u16,
            destination_port: ports as u16,
            version: version.into(),
            may_be_fragmented: is_large.into(),
            flags: if is_fragment { datagram_flag::FRAGMENT } else { 0 },
        })
    }

    #[inline(always)]
    fn tuple(&self) -> u64 {
        flows::key(self.source, self.destination)
    }
}

/// `start` is the address of the datagram's IP header.
#[inline(never)]
pub fn follow(buffer: Buffer, start: u64, position: Position) -> Followed {
    let header = match InPlace::is_allowed() {
        true => Header::read(&InPlace::at(start)),
        false => Header::read(&Copied::at(start)),
    };
    let Some(mut header) = header else { return Followed::NO };
    if !InPlace::is_allowed() {
        kernel::verifier_barrier(&mut header);
    }
    // An ICMP error is not the datagram that it quotes.
    header.fingerprint ^= position.0 & Position::QUOTED;
    let owner = if header.may_be_fragmented == 1 { header.fingerprint.into() } else { buffer.number() };
    let index = (mix(owner, 0) >> 40) as u32 % SLOTS;
    let Some(slot) = IN_FLIGHT.get_ptr_mut(index) else { return Followed::NO };
    // SAFETY: The slot is plain integers. Another CPU writes it only for another buffer with the same index, and then
    // one of the two datagrams is not known again.
    let slot = unsafe { &mut *slot };
    let (identity, tuple) = (mix(owner, header.fingerprint) | 1, header.tuple());
    let spot = || mix(mix(tuple, position.0), if position.is_at_device() { buffer.device_number() } else { 0 });
    let previous = swap_latest(SLOTS);
    // The kernel clones a buffer to flood it over a bridge, or to make room for a tunnel's headers.
    if previous != index
        && !matches!(position.point(), point::RECEIVED | point::DROPPED)
        && let Some(original) = IN_FLIGHT.get_ptr_mut(previous)
    {
        // SAFETY: As above, and it is another slot.
        let original = unsafe { &mut *original };
        let was_sent = original.last_point == u32::from(point::SENT);
        // The clone's slot may still hold an earlier datagram of the flow, which had the same buffer.
        if original.fingerprint == header.fingerprint
            && (!was_sent || slot.identity != identity)
            && original.may_go_on(buffer, tuple, position)
            && spot() != original.first_spot
        {
            *slot = *original;
            (slot.identity, original.identity) = (identity, if was_sent { original.identity } else { 0 });
        }
    }
    if slot.identity == identity {
        if slot.may_go_on(buffer, tuple, position) && spot() != slot.first_spot {
            swap_latest(index);
            return go_on(buffer, slot, &header, position, index);
        }
        slot.identity = 0;
    }

    let (server, client, server_port) = match position.has(Position::QUOTED) {
        true => (header.destination, header.source, header.destination_port),
        false => (header.source, header.destination, header.source_port),
    };
    let mut selection = selected::NO;
    match flows::reply(client, server, server_port) {
        Reply::Awaited(request) => {
            let flags = request.flags | datagram_flag::REPLY;
            slot.datagram = Datagram { answers: request.sequence, flags, ..Zeroable::zeroed() };
            (slot.sequence, slot.flow) = (new_sequence(identity), 0);
        }
        // A client's port may be one that is selected, and then it is for conntrack to say which way the flow runs.
        Reply::Unawaited if !follow::may_select(header.destination_port) => (slot.sequence, slot.flow) = (0, 0),
        _ if position.has(Position::QUOTED) || !may_open(buffer, &header, position) => return Followed::NO,
        _ if flows::passes_over(tuple) => (slot.sequence, slot.flow) = (0, tuple),
        _ => {
            selection = selection_of(buffer, start, &header, position);
            kernel::verifier_barrier(&mut selection);
            if selection == selected::NO {
                return Followed::NO;
            }
            let is_admitted = flows::admit(tuple, &mut slot.datagram) && record::has_room_for_datagram();
            slot.datagram.flags = if selection & selected::DNS != 0 { datagram_flag::DNS } else { 0 };
            (slot.sequence, slot.flow) = (if is_admitted { new_sequence(identity) } else { 0 }, tuple);
        }
    }
    (slot.identity, slot.first_spot, slot.tuple, slot.last_point) = (identity, spot(), tuple, position.point().into());
    (slot.fingerprint, slot.has_arrived) = (header.fingerprint, (position.point() == point::RECEIVED).into());
    swap_latest(index);
    if slot.sequence == 0 {
        return Followed::NO;
    }
    // Its tuple is new to it, so that its reply is awaited.
    slot.tuple = 0;
    note_step(buffer, slot, &header, position);
    Followed::new(index, selection & !selected::DNS)
}

impl Slot {
    /// Whether this can be its datagram at a later place, and not another one in the same buffer.
    #[inline(always)]
    fn may_go_on(&self, buffer: Buffer, tuple: u64, position: Position) -> bool {
        let is_same = tuple == self.tuple;
        match position.point() {
            // A bridge hands a packet up after PREROUTING. Nothing else translates one just before it is received.
            point::RECEIVED => is_same || buffer.has_conntrack(),
            _ if !buffer.is_locally_made() => true,
            // A tunnel clears the input device.
            _ if self.has_arrived == 1 => is_same && position.has(Position::IN_TUNNEL),
            // This is where the host's next datagram starts.
            point::HOOK_ENTERED => is_same || self.last_point == u32::from(point::HOOK_ENTERED),
            point::HOOK_PASSED => true,
            _ => is_same || matches!(self.last_point as u8, point::HOOK_ENTERED | point::HOOK_PASSED),
        }
    }
}

/// For each packet that arrives. It may be the answer to ARP that sets waiting datagrams going, which are no clones.
#[inline(always)]
pub fn forget_latest() {
    if gate::has_datagrams() {
        swap_latest(SLOTS);
    }
}

#[inline(always)]
fn swap_latest(index: u32) -> u32 {
    // SAFETY: The value is this CPU's own.
    LATEST.get_ptr_mut(0).map_or(SLOTS, |latest| unsafe { latest.replace(index) })
}

#[inline(always)]
fn go_on(buffer: Buffer, slot: &mut Slot, header: &Header, position: Position, index: u32) -> Followed {
    slot.last_point = position.point().into();
    slot.has_arrived |= u32::from(position.point() == point::RECEIVED);
    if slot.sequence != 0 {
        note_step(buffer, slot, header, position);
        return Followed::new(index, selected::NO);
    }
    slot.tuple = header.tuple();
    if position.point() == point::DROPPED {
        flows::count_drop(slot.flow);
    }
    Followed::NO
}

/// Has the reply to a request awaited under each tuple that the request has on the node.
#[inline(always)]
fn note_step(buffer: Buffer, slot: &mut Slot, header: &Header, position: Position) {
    let (is_request, flags) = (slot.flow != 0, &mut slot.datagram.flags);
    let is_dns = DNS_PORT == if is_request { header.destination_port } else { header.source_port };
    *flags = *flags & !datagram_flag::FRAGMENT | header.flags | if is_dns { datagram_flag::DNS } else { 0 };
    if slot.tuple == header.tuple() || is_request && position.is_before_confirmation() {
        return;
    }
    slot.tuple = header.tuple();
    if is_request && position.point() != point::DROPPED && (!position.is_at_device() || buffer.is_on_node()) {
        let request = flows::Request { sequence: slot.sequence, flags: *flags & datagram_flag::DNS };
        flows::await_reply(header.source, header.destination, header.destination_port, request);
    }
}

/// Never 0, and not the same twice within a minute.
#[inline(always)]
fn new_sequence(identity: u64) -> u32 {
    let now = kernel::now();
    gate::wake_for_datagram(now);
    ((now >> 4) as u32 ^ (identity >> 56) as u32) | 1
}

#[inline(always)]
fn may_open(buffer: Buffer, header: &Header, position: Position) -> bool {
    let is_first_sight = match position.point() {
        point::RECEIVED => buffer.is_on_node(),
        // It may never leave its pod. User space knows which namespaces are pods.
        point::DROPPED => !position.has(Position::IN_TUNNEL) && buffer.is_from_own_namespace(),
        _ => !position.has(Position::IN_TUNNEL),
    };
    let is_after_nat = matches!(position.point(), point::SENT | point::DROPPED);
    position.may_open()
        && is_first_sight
        && (follow::may_select(header.destination_port) || is_after_nat && follow::may_select(buffer.original_port()))
}

/// One of [`selected`], by the tuple that the client asked for.
#[inline(always)]
fn selection_of(buffer: Buffer, start: u64, header: &Header, position: Position) -> u8 {
    let mut flow = Flow::zeroed();
    let state = buffer.conntrack(header.version.into(), false, &mut flow);
    if flow.version == 0 || position.has(Position::IN_TUNNEL) {
        // With an entry and no tuple from it, this is a reply, or NAT may have changed it.
        if !matches!(state, conntrack::NONE | conntrack::UNTRACKED) {
            return selected::NO;
        }
        if header.version == 4 {
            kernel::copy(&mut flow.source[..4], start + 12);
            kernel::copy(&mut flow.destination[..4], start + 16);
        } else {
            kernel::copy(&mut flow.source, start + 8);
            kernel::copy(&mut flow.destination, start + 24);
        }
        (flow.destination_port, flow.version) = (header.destination_port, header.version.into());
    }
    kernel::verifier_barrier(&mut flow);
    let selection = follow::selection_of(&flow);
    let is_off_node = || position.point() == point::DROPPED && buffer.namespace() != follow::node_namespace();
    if selection == selected::IF_FAILING && is_off_node() { selected::NO } else { selection }
}
