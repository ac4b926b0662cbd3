//! Recognises handshake packets and datagrams by their headers, bare or inside one tunnel.

use bytemuck::Pod;
use kptrace_ebpf::event::{Flow, Packet, kind, tunnel};

use crate::{datagram::Followed, follow, kernel};

pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;

pub const ICMP: u8 = 1;
pub const IPV4_IN_IP: u8 = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const IPV6_IN_IP: u8 = 41;
pub const IPV6_FRAGMENT: u8 = 44;
pub const ICMPV6: u8 = 58;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// The linear part of a packet, from its first IP header on.
#[derive(Clone, Copy)]
pub struct Headers {
    pub start: u64,
    pub length: u32,
}

/// A handshake packet, or a datagram.
#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Parsed {
    pub packet: Packet,
    /// The sequence number of the SYN that this packet is, answers or quotes.
    pub sequence: u32,
    /// The bytes of data in a SYN, which its reply may acknowledge too (TCP Fast Open).
    pub data_length: u32,
    /// Where the headers end and the payload starts.
    pub end: u32,
    pub datagram: Followed,
}

/// What follows an IP header.
#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Payload {
    offset: u32,
    end: u32,
    id: u16,
    protocol: u16,
}

impl Headers {
    /// Fills `parsed`, which starts out zeroed but for `datagram`, if this is a handshake packet or that datagram.
    #[inline(always)]
    pub fn parse(self, parsed: &mut Parsed) -> Option<()> {
        let packet = &mut parsed.packet;
        let mut payload = self.ip(0, &mut packet.flow)?;
        kernel::verifier_barrier(packet);
        if let Some(mut inner) = self.tunnel(payload, packet) {
            kernel::verifier_barrier(&mut inner);
            kernel::verifier_barrier(packet);
            packet.outer = packet.flow;
            packet.outer_id = payload.id;
            payload = self.ip(inner, &mut packet.flow)?;
            kernel::verifier_barrier(packet);
        }
        match payload.protocol as u8 {
            TCP => self.tcp(payload, parsed),
            UDP => {
                set_ports(packet, self.get(payload.offset)?, payload.offset);
                (packet.kind, parsed.end) = (kind::DATAGRAM, payload.offset + 8);
                Some(())
            }
            ICMP | ICMPV6 => self.icmp_error(payload, parsed),
            _ => None,
        }
    }

    #[inline(always)]
    fn get<T: Pod>(self, offset: u32) -> Option<T> {
        (offset + size_of::<T>() as u32 <= self.length).then(|| kernel::read(self.start, offset))
    }

    #[inline(always)]
    fn ip(self, offset: u32, flow: &mut Flow) -> Option<Payload> {
        let mut payload: Payload = bytemuck::Zeroable::zeroed();
        read_ip(self.start, self.length, offset, flow, &mut payload).then(|| {
            kernel::verifier_barrier(&mut payload);
            payload
        })
    }

    /// Where the inner IP header starts, if this is a tunnel packet.
    #[inline(always)]
    fn tunnel(self, outer: Payload, packet: &mut Packet) -> Option<u32> {
        match outer.protocol as u8 {
            IPV4_IN_IP | IPV6_IN_IP => {
                packet.tunnel = tunnel::IPIP;
                return Some(outer.offset);
            }
            UDP => {}
            _ => return None,
        }
        let bytes: [u8; 12] = self.get(outer.offset)?;
        packet.flow.source_port = u16::from_be_bytes([bytes[0], bytes[1]]);
        packet.flow.destination_port = u16::from_be_bytes([bytes[2], bytes[3]]);
        packet.tunnel = follow::tunnel_on_port(packet.flow.destination_port);
        let mut inner = outer.offset + 16;
        match packet.tunnel {
            tunnel::VXLAN => {}
            tunnel::GENEVE => {
                inner += u32::from(bytes[8] & 0x3f) * 4;
                let carried = u16::from_be_bytes([bytes[10], bytes[11]]);
                if matches!(carried, ETHERTYPE_IPV4 | ETHERTYPE_IPV6) {
                    return Some(inner);
                }
            }
            _ => return None,
        }
        let ethertype = u16::from_be(self.get(inner + 12)?);
        matches!(ethertype, ETHERTYPE_IPV4 | ETHERTYPE_IPV6).then_some(inner + 14)
    }

    #[inline(always)]
    fn tcp(self, payload: Payload, parsed: &mut Parsed) -> Option<()> {
        let words: [u32; 4] = self.get(payload.offset)?;
        let [length, flags, ..] = words[3].to_ne_bytes();
        let (sequence, acknowledged) = (u32::from_be(words[1]), u32::from_be(words[2]));
        (parsed.packet.kind, parsed.sequence) = match flags & (SYN | RST | ACK) {
            SYN => (kind::SYN, sequence),
            RST => (kind::CLIENT_RESET, sequence.wrapping_sub(1)),
            both if both == SYN | ACK => (kind::SYN_ACK, acknowledged.wrapping_sub(1)),
            both if both == RST | ACK => (kind::RESET, acknowledged.wrapping_sub(1)),
            _ => return None,
        };
        set_ports(&mut parsed.packet, words[0], payload.offset);
        parsed.end = payload.offset + u32::from(length >> 4) * 4;
        parsed.data_length = payload.end.saturating_sub(parsed.end);
        Some(())
    }

    /// An error need only quote eight bytes of TCP, which end with the sequence number.
    #[inline(always)]
    fn icmp_error(self, payload: Payload, parsed: &mut Parsed) -> Option<()> {
        let packet = &mut parsed.packet;
        [packet.icmp_type, packet.icmp_code] = self.get(payload.offset)?;
        // Unreachable, time exceeded and parameter problem; redirects and "too big" end nothing.
        match (payload.protocol as u8, packet.icmp_type, packet.icmp_code) {
            (ICMP, 3, 4) => return None,
            (ICMP, 3 | 11 | 12, _) | (ICMPV6, 1 | 3 | 4, _) => {}
            _ => return None,
        }
        packet.icmp_sender = packet.flow.source;
        let quoted = self.ip(payload.offset + 8, &mut packet.flow)?;
        packet.kind = match quoted.protocol as u8 {
            TCP => kind::ICMP_ERROR,
            UDP => kind::DATAGRAM_ERROR,
            _ => return None,
        };
        let words: [u32; 2] = self.get(quoted.offset)?;
        set_ports(packet, words[0], quoted.offset);
        parsed.sequence = u32::from_be(words[1]);
        parsed.end = quoted.offset + 8;
        Some(())
    }
}

#[inline(always)]
fn set_ports(packet: &mut Packet, ports: u32, offset: u32) {
    let ports = u32::from_be(ports);
    packet.flow.source_port = (ports >> 16) as u16;
    packet.flow.destination_port = ports as u16;
    packet.transport_offset = offset as u16;
}

/// Reads one IP header. It is a function of its own so that the program holds one copy of it.
#[inline(never)]
fn read_ip(start: u64, length: u32, offset: u32, flow: &mut Flow, payload: &mut Payload) -> bool {
    let at = start + u64::from(offset);
    let words: [u16; 5] = kernel::read(at, 0);
    let first = words[0].to_ne_bytes()[0];
    flow.version = u32::from(first >> 4);
    if flow.version == 4 {
        // Only the first fragment has the transport header.
        if u16::from_be(words[3]) & 0x1fff != 0 {
            return false;
        }
        flow.source = [0; 16];
        flow.destination = [0; 16];
        kernel::copy(&mut flow.source[..4], at + 12);
        kernel::copy(&mut flow.destination[..4], at + 16);
        payload.offset = offset + u32::from(first & 0xf) * 4;
        payload.end = offset + u32::from(u16::from_be(words[1]));
        payload.id = words[2];
        payload.protocol = words[4].to_ne_bytes()[1].into();
    } else if flow.version == 6 {
        kernel::copy(&mut flow.source, at + 8);
        kernel::copy(&mut flow.destination, at + 24);
        payload.offset = offset + 40;
        payload.end = payload.offset + u32::from(u16::from_be(words[2]));
        payload.protocol = words[3].to_ne_bytes()[0].into();
        // Only the first fragment has the transport header.
        if payload.protocol == IPV6_FRAGMENT.into() {
            let [next, _, high, low]: [u8; 4] = kernel::read(start, payload.offset);
            if u16::from_be_bytes([high, low]) & 0xfff8 != 0 {
                return false;
            }
            (payload.protocol, payload.offset) = (next.into(), payload.offset + 8);
        }
        // Hop-by-hop options, a routing header and destination options.
        for _ in 0..3 {
            if !matches!(payload.protocol, 0 | 43 | 60) {
                break;
            }
            let [next, extra]: [u8; 2] = kernel::read(start, payload.offset);
            payload.protocol = next.into();
            payload.offset += 8 + u32::from(extra) * 8;
        }
    } else {
        return false;
    }
    payload.offset <= length
}
