//! Reads kernel structures at the offsets that user space found in BTF.

use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_probe_read_kernel};
use bytemuck::Pod;
use kptrace_ebpf::{
    event::{self, Flow, conntrack, datagram_flag},
    layout::{ABSENT, Layout},
};

use crate::{
    parse::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Headers},
    words::{InPlace, Words},
};

#[unsafe(no_mangle)]
// SAFETY: `Layout` is plain integers.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

/// One field of [`LAYOUT`]. The read is volatile because the loader replaces the value.
macro_rules! offset {
    ($($name:ident).+) => {
        $crate::kernel::frozen(&$crate::kernel::LAYOUT.$($name).+)
    };
}
pub(crate) use offset;

#[inline(always)]
pub fn frozen<T: Copy>(global: &'static T) -> T {
    // SAFETY: A reference is valid and aligned.
    unsafe { core::ptr::read_volatile(global) }
}

/// A plain load, for the hot path. `base` must be a pointer whose type the verifier knows.
#[inline(always)]
pub fn field<T: Pod>(base: u64, offset: u32) -> T {
    // SAFETY: The verifier checks the access against the structure's BTF.
    unsafe { ((base + u64::from(offset)) as *const T).read_volatile() }
}

/// A load from anywhere. It gives zeros if the address is not readable.
#[inline(always)]
pub fn read<T: Pod>(base: u64, offset: u32) -> T {
    let mut value = core::mem::MaybeUninit::<T>::uninit();
    let from = (base + u64::from(offset)) as *const _;
    // SAFETY: The helper fills all of `value`, with zeros on a fault, and any bytes are a `T`.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, from);
        value.assume_init()
    }
}

/// Like [`read`], straight into its destination.
#[inline(always)]
pub fn copy(to: &mut [u8], from: u64) {
    // SAFETY: The helper writes exactly the slice, and handles a fault in the source.
    unsafe { bpf_probe_read_kernel(to.as_mut_ptr().cast(), to.len() as u32, from as *const _) };
}

/// Makes the verifier forget what it knows of a value, by copying it onto itself.
///
/// Before 6.2 the verifier keeps apart any two ways through a program that differ in one number, so
/// the ways through each step multiply. After this they are one again.
#[inline(always)]
pub fn verifier_barrier<T: Pod>(value: &mut T) {
    let place = core::ptr::from_mut(value);
    // SAFETY: The helper writes exactly the value, and any bytes are a `T`.
    unsafe { bpf_probe_read_kernel(place.cast(), size_of::<T>() as u32, place.cast()) };
}

/// `CLOCK_MONOTONIC`, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: The helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// The low bits of a packet's pointer to its conntrack entry, which say what it is to that entry.
const INFO_BITS: u64 = 7;
const IP_CT_IS_REPLY: u64 = 3;
const LOOPBACK_IFINDEX: u32 = 1;

/// A `struct sk_buff`.
#[derive(Clone, Copy)]
pub struct Buffer(pub u64);

impl Buffer {
    /// On arrival the network header is not set yet, and VLAN tags are still in the packet.
    #[inline(always)]
    pub fn headers_on_arrival(self) -> Option<Headers> {
        let head: u64 = field(self.0, offset!(skb_head));
        let mut start: u64 = field(self.0, offset!(skb_data));
        let mut ethertype = self.ethertype();
        for _ in 0..2 {
            if matches!(ethertype, 0x8100 | 0x88a8) {
                ethertype = u16::from_be(read(start, 2));
                start += 4;
            }
        }
        let tail: u32 = field(self.0, offset!(skb_tail));
        matches!(ethertype, ETHERTYPE_IPV4 | ETHERTYPE_IPV6)
            .then(|| Headers { start, length: u64::from(tail).saturating_sub(start.wrapping_sub(head)) as u32 })
    }

    #[inline(always)]
    pub fn headers(self) -> Option<Headers> {
        matches!(self.ethertype(), ETHERTYPE_IPV4 | ETHERTYPE_IPV6 | 0x8100 | 0x88a8).then(|| self.network_headers())
    }

    #[inline(always)]
    pub fn network_headers(self) -> Headers {
        let head: u64 = field(self.0, offset!(skb_head));
        let network = u32::from(field::<u16>(self.0, offset!(skb_network_header)));
        let tail: u32 = field(self.0, offset!(skb_tail));
        Headers { start: head + u64::from(network), length: tail.saturating_sub(network) }
    }

    #[inline(always)]
    fn ethertype(self) -> u16 {
        u16::from_be(field(self.0, offset!(skb_protocol)))
    }

    #[inline(always)]
    pub fn device(self) -> Device {
        Device(read(self.0, offset!(skb_device)))
    }

    /// Tells this buffer from others. The verifier allows no arithmetic on a pointer, except to subtract another.
    #[inline(always)]
    pub fn number(self) -> u64 {
        let (mut number, other) = (self.0, (&raw const LAYOUT).addr());
        // SAFETY: It only subtracts one register from another.
        unsafe { core::arch::asm!("{} -= {}", inout(reg) number, in(reg) other, options(nomem, pure)) };
        number
    }

    /// Tells a packet's device from those of any namespace.
    #[inline(always)]
    pub fn device_number(self) -> u32 {
        let device = field(self.0, offset!(skb_device));
        let namespace: u32 = field(field(device, offset!(device_namespace)), offset!(namespace_inode));
        namespace << 16 ^ field::<u32>(device, offset!(device_index))
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        field(self.0, offset!(skb_mark))
    }

    /// Whether this machine made the packet, rather than received it.
    #[inline(always)]
    pub fn is_locally_made(self) -> bool {
        field::<u32>(self.0, offset!(skb_input_index)) == 0
    }

    /// Whether a process of the packet's own namespace made it, though the loopback device may have handed it back.
    #[inline(always)]
    pub fn is_from_own_namespace(self) -> bool {
        field::<u32>(self.0, offset!(skb_input_index)) <= LOOPBACK_IFINDEX
    }

    /// Whether its device is still the one that it came in by.
    #[inline(always)]
    pub fn is_on_input_device(self) -> bool {
        !self.is_from_own_namespace()
            && field::<u32>(self.0, offset!(skb_input_index)) == read::<u32>(self.device().0, offset!(device_index))
    }

    #[inline(always)]
    pub fn destination_mac(self) -> [u8; 6] {
        let mac: u16 = field(self.0, offset!(skb_mac_header));
        match u32::from(mac) + 14 <= field::<u16>(self.0, offset!(skb_network_header)).into() {
            true => read(field(self.0, offset!(skb_head)), mac.into()),
            false => [0; 6],
        }
    }

    /// For a packet that has a device.
    #[inline(always)]
    pub fn is_on_node(self) -> bool {
        let namespace = field(field(self.0, offset!(skb_device)), offset!(device_namespace));
        field::<u32>(namespace, offset!(namespace_inode)) == crate::follow::node_namespace()
    }

    #[inline(always)]
    pub fn is_from_ipsec(self) -> bool {
        offset!(ipsec_extension) != 0
            && u32::from(field::<u8>(self.0, offset!(skb_extensions))) & offset!(ipsec_extension) != 0
    }

    /// The packet has no device in OUTPUT and in TCP. With no socket either, this gives 0.
    #[inline(always)]
    pub fn namespace(self) -> u32 {
        let namespace: u64 = match self.device().0 {
            0 => read(read(self.0, offset!(skb_socket)), offset!(sock_namespace)),
            device => read(device, offset!(device_namespace)),
        };
        read(namespace, offset!(namespace_inode))
    }

    /// The inode of the listening socket behind a SYN-ACK, or 0, as with a SYN cookie.
    #[inline(always)]
    pub fn listener(self) -> u64 {
        const TCP_NEW_SYN_RECV: u8 = 12;
        let request: u64 = read(self.0, offset!(skb_socket));
        if read::<u8>(request, offset!(sock_state)) != TCP_NEW_SYN_RECV {
            return 0;
        }
        let listener = read(request, offset!(sock_listener));
        let socket = read(listener, offset!(sock_socket));
        let file = read(socket, offset!(socket_file));
        read(read(file, offset!(file_inode)), offset!(inode_number))
    }

    #[inline(always)]
    pub fn has_conntrack(self) -> bool {
        offset!(skb_conntrack) != ABSENT && field::<u64>(self.0, offset!(skb_conntrack)) != 0
    }

    /// The port that the client asked for, or 0 if conntrack does not tell.
    #[inline(always)]
    pub fn original_port(self) -> u16 {
        if offset!(skb_conntrack) == ABSENT || offset!(conntrack_status) == ABSENT {
            return 0;
        }
        match field::<u64>(self.0, offset!(skb_conntrack)) & !INFO_BITS {
            0 => 0,
            entry if InPlace::is_allowed() => {
                let word = InPlace::at(entry + u64::from(offset!(conntrack_destination_port))).word(0);
                (u32::from_be(word) >> 16) as u16
            }
            entry => u16::from_be(read(entry, offset!(conntrack_destination_port))),
        }
    }

    /// Its pointer to its conntrack entry, and what it is to that entry. Zeros if the entry cannot be read.
    #[inline(always)]
    fn entry(self) -> (u64, u64) {
        let is_readable = offset!(skb_conntrack) != ABSENT && offset!(conntrack_status) != ABSENT;
        let word: u64 = if is_readable { field(self.0, offset!(skb_conntrack)) } else { 0 };
        (word & !INFO_BITS, word & INFO_BITS)
    }

    /// Whether conntrack has it in a connection that has had packets both ways.
    #[inline(always)]
    pub fn is_established(self) -> bool {
        matches!(self.entry(), (1.., 0 | IP_CT_IS_REPLY))
    }

    /// Whether its conntrack entry has had no reply yet.
    #[inline(always)]
    pub fn has_new_entry(self) -> bool {
        const IP_CT_NEW: u64 = 2;
        matches!(self.entry(), (1.., IP_CT_NEW))
    }

    #[inline(always)]
    pub fn is_conntrack_reply(self) -> bool {
        self.entry().1 >= IP_CT_IS_REPLY
    }

    /// One of [`conntrack`], without a look inside the entry.
    #[inline(always)]
    pub fn conntrack_state(self) -> u8 {
        match self.entry() {
            (1.., _) => conntrack::CONFIRMED,
            (_, 1..) => conntrack::UNTRACKED,
            _ if self.has_conntrack() => conntrack::OPAQUE,
            _ => conntrack::NONE,
        }
    }

    /// Fills `flow` with the tuple of its entry's requests, before or after NAT. `start` is the packet's IP header.
    #[inline(never)]
    pub fn entry_tuple(self, is_translated: bool, start: u64, flow: &mut Flow) -> bool {
        let (entry, _) = self.entry();
        if entry == 0 {
            return false;
        }
        let ends = [
            (offset!(conntrack_source), offset!(conntrack_source_port)),
            (offset!(conntrack_destination), offset!(conntrack_destination_port)),
        ];
        let (tuple, source, destination) = match is_translated {
            true => (entry + u64::from(offset!(conntrack_reply)), ends[1], ends[0]),
            false => (entry, ends[0], ends[1]),
        };
        copy(&mut flow.source, tuple + u64::from(source.0));
        copy(&mut flow.destination, tuple + u64::from(destination.0));
        flow.source_port = u16::from_be(read(tuple, source.1));
        flow.destination_port = u16::from_be(read(tuple, destination.1));
        flow.version = (read::<u8>(start, 0) >> 4).into();
        true
    }

    #[inline(always)]
    pub fn input_index(self) -> u32 {
        field(self.0, offset!(skb_input_index))
    }

    /// For a packet that has a device.
    #[inline(always)]
    pub fn is_on_loopback(self) -> bool {
        field::<u32>(field(self.0, offset!(skb_device)), offset!(device_index)) == LOOPBACK_IFINDEX
    }

    /// The [`datagram_flag`]s that its conntrack entry decides.
    #[inline(always)]
    pub fn conntrack_flags(self) -> u32 {
        const IPS_SEEN_REPLY: u32 = 1 << 1;
        if offset!(skb_conntrack) == ABSENT {
            return 0;
        }
        let word: u64 = field(self.0, offset!(skb_conntrack));
        let (entry, is_readable) = (word & !INFO_BITS, offset!(conntrack_status) != ABSENT);
        let status: u32 = if is_readable { read(entry, offset!(conntrack_status)) } else { 0 };
        let is_reply = entry != 0 && word & INFO_BITS >= IP_CT_IS_REPLY;
        u32::from(is_reply) * datagram_flag::CONNTRACK_REPLY + (status & IPS_SEEN_REPLY) / 2 * datagram_flag::SEEN_REPLY
    }

    /// For a packet whose conntrack entry can be read.
    #[inline(always)]
    pub fn describe_server(self, event: &mut event::Event) {
        let reply = (field::<u64>(self.0, offset!(skb_conntrack)) & !INFO_BITS) + u64::from(offset!(conntrack_reply));
        copy(&mut event.server, reply + u64::from(offset!(conntrack_source)));
        event.server_port = read(reply, offset!(conntrack_source_port));
    }

    /// The packet's [`conntrack`] state. Fills `origin` if the entry can be read and the packet
    /// travels in the direction that `is_reply` expects.
    #[inline(always)]
    pub fn conntrack(self, version: u32, is_reply: bool, origin: &mut Flow) -> u8 {
        const IP_CT_UNTRACKED: u64 = 7;
        const IPS_CONFIRMED: u64 = 1 << 3;
        const IPS_TEMPLATE: u64 = 1 << 11;

        if offset!(skb_conntrack) == ABSENT {
            return conntrack::NONE;
        }
        let word: u64 = field(self.0, offset!(skb_conntrack));
        let (entry, info) = (word & !INFO_BITS, word & INFO_BITS);
        if entry == 0 {
            return if info == IP_CT_UNTRACKED { conntrack::UNTRACKED } else { conntrack::NONE };
        }
        if offset!(conntrack_status) == ABSENT {
            return conntrack::OPAQUE;
        }
        let status: u64 = read(entry, offset!(conntrack_status));
        if status & IPS_TEMPLATE != 0 {
            return conntrack::NONE;
        }
        if (info >= IP_CT_IS_REPLY) == is_reply {
            origin.version = version;
            origin.source = read(entry, offset!(conntrack_source));
            origin.destination = read(entry, offset!(conntrack_destination));
            origin.source_port = u16::from_be(read(entry, offset!(conntrack_source_port)));
            origin.destination_port = u16::from_be(read(entry, offset!(conntrack_destination_port)));
        }
        if status & IPS_CONFIRMED != 0 { conntrack::CONFIRMED } else { conntrack::NEW }
    }
}

/// A `struct net_device`, or null.
#[derive(Clone, Copy)]
pub struct Device(pub u64);

impl Device {
    #[inline(always)]
    pub fn describe(self, to: &mut event::Device) {
        if self.0 == 0 {
            return *to = bytemuck::Zeroable::zeroed();
        }
        to.index = read(self.0, offset!(device_index));
        to.mtu = read(self.0, offset!(device_mtu));
        copy(&mut to.name, self.0 + u64::from(offset!(device_name)));
    }
}
