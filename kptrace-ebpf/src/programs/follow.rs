//! Decides which SYNs are followed, and remembers them so that their replies are too.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, lpm_trie::Key},
};
use kptrace_ebpf::{
    Address,
    event::{Flow, selected, tunnel},
    selection::{FOLLOWED_SYNS, MAX_ENDS, MAX_NETWORKS, MAX_TARGETS, Network, PORT_WORDS, Scope, Target, list},
};

use crate::kernel::frozen;

#[unsafe(no_mangle)]
// SAFETY: `Scope` is plain integers.
static SCOPE: Scope = unsafe { core::mem::zeroed() };

/// Two bitmaps: the ports selected on every address, then those selected on any.
#[map]
static PORTS: Array<u64> = Array::with_max_entries(2 * PORT_WORDS, 0);

/// Each with one of [`selected`].
#[map]
static TARGETS: HashMap<Target, u8> = HashMap::with_max_entries(MAX_TARGETS, BPF_F_NO_PREALLOC);

#[map]
static NETWORKS: LpmTrie<Network, u8> = LpmTrie::with_max_entries(MAX_NETWORKS + MAX_ENDS, BPF_F_NO_PREALLOC);

/// From a number that a packet may carry to the sequence number of its SYN. That number survives
/// NAT, clones, namespaces and tunnels, which the packet's address and tuple do not.
#[map]
static FOLLOWED: LruHashMap<u32, Followed> = LruHashMap::with_max_entries(FOLLOWED_SYNS, 0);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Followed {
    pub sequence: u32,
    /// The tag of the first SYN that had this number.
    pub tag: u32,
    /// 1 once another SYN with this number has been turned away, after which the number alone is not enough.
    pub is_ambiguous: u16,
    /// 1 once its client has ended the handshake, after which a reset is the connection's.
    pub is_established: u16,
}

#[inline(always)]
pub fn node_namespace() -> u32 {
    frozen(&SCOPE.namespace)
}

#[inline(always)]
pub fn has_tcp() -> bool {
    frozen(&SCOPE.has_tcp) == 1
}

#[inline(always)]
pub fn has_udp() -> bool {
    frozen(&SCOPE.has_udp) == 1
}

#[inline(always)]
pub fn has_connections() -> bool {
    frozen(&SCOPE.has_connections) == 1
}

#[inline(always)]
pub fn tunnel_on_port(port: u16) -> u8 {
    let carries = |known: &'static u16| frozen(known) == port;
    if port == 0 {
        tunnel::NONE
    } else if SCOPE.vxlan_ports.iter().any(carries) {
        tunnel::VXLAN
    } else if SCOPE.geneve_ports.iter().any(carries) {
        tunnel::GENEVE
    } else {
        tunnel::NONE
    }
}

/// Whether the port is selected on any address or on some.
#[inline(always)]
pub fn may_select(port: u16) -> bool {
    has_port(PORT_WORDS, port)
}

#[inline(always)]
fn has_port(first_word: u32, port: u16) -> bool {
    PORTS.get(first_word + u32::from(port / 64)).is_some_and(|word| (word >> (port % 64)) & 1 == 1)
}

/// One of [`selected`], with [`selected::DNS`] added for such a target.
#[inline(always)]
pub fn selection_of(flow: &Flow) -> u8 {
    let port = flow.destination_port;
    let target = Target { address: flow.destination, port, version: flow.version as u16 };
    // SAFETY: The value is a plain integer, copied at once.
    let by_address = || unsafe { TARGETS.get(target) }.copied().unwrap_or(selected::NO);
    let selection = if has_port(0, port) { selected::YES } else { by_address() };
    let is_wanted = selection != selected::NO
        && is_listed(list::FROM, flow.version, &flow.source).unwrap_or(true)
        && !is_listed(list::NOT_FROM, flow.version, &flow.source).unwrap_or(false)
        && is_listed(list::TO, flow.version, &flow.destination).unwrap_or(true)
        && (is_listed(list::EITHER_END, flow.version, &flow.source).unwrap_or(true)
            || is_listed(list::EITHER_END, flow.version, &flow.destination).unwrap_or(true));
    if is_wanted { selection } else { selected::NO }
}

/// `None` if the list is not in use.
#[inline(always)]
fn is_listed(list: u16, version: u32, address: &Address) -> Option<bool> {
    (frozen(&SCOPE.lists) & u32::from(list) != 0).then(|| {
        let network = Network { list, version: version as u16, address: *address };
        NETWORKS.get(Key::new(Network::TAG_BITS + 128, network)).is_some()
    })
}

/// Starts to follow a SYN. Returns false if the kernel could not store it.
#[inline(always)]
pub fn remember(sequence: u32, tag: u32, data_length: u32) -> bool {
    let stored = |number: u32| {
        FOLLOWED.insert(number, Followed { sequence, tag, is_ambiguous: 0, is_established: 0 }, 0).is_ok()
    };
    stored(sequence) && (data_length == 0 || stored(sequence.wrapping_add(data_length)))
}

#[inline(always)]
pub fn mark_ambiguous(sequence: u32) {
    if let Some(followed) = FOLLOWED.get_ptr_mut(sequence) {
        // SAFETY: It is an aligned word of the map's value, which other CPUs only ever set to the same.
        unsafe { (*followed).is_ambiguous = 1 };
    }
}

#[inline(always)]
pub fn mark_established(sequence: u32, is_established: bool) {
    if let Some(followed) = FOLLOWED.get_ptr_mut(sequence) {
        // SAFETY: It is an aligned part of the map's value, which is only ever replaced whole.
        unsafe { (*followed).is_established = is_established.into() };
    }
}

#[inline(always)]
pub fn syn_of(number: u32) -> Option<Followed> {
    // SAFETY: The value is plain integers, copied at once.
    unsafe { FOLLOWED.get(number) }.copied()
}
