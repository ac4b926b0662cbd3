//! The hot path: rules out nearly every packet by a few words of its headers.
//!
//! It does not check that those words are inside the packet. If they are not, the parser would refuse
//! the packet too, so neither answer is wrong.

use kptrace_ebpf::event::{point, tunnel};

use crate::{
    connections,
    datagram::Position,
    follow, gate,
    kernel::Buffer,
    parse::{ACK, Headers, ICMP, ICMPV6, IPV4_IN_IP, IPV6_FRAGMENT, IPV6_IN_IP, RST, SYN, TCP, UDP},
    words::{Copied, InPlace, Words},
};

/// Whether a SYN or a datagram can be seen for the first time at a place, and with which port.
#[derive(Clone, Copy, PartialEq)]
pub enum Opening {
    BeforeNat,
    AfterNat,
    /// As after NAT, and a SYN-ACK may be the first that is seen of its attempt too.
    AtDrop,
    Never,
}

/// What the first words of an IP packet show.
#[derive(Clone, Copy, PartialEq)]
enum Shows {
    /// Neither TCP, nor UDP, nor a tunnel.
    Nothing,
    /// TCP that is no part of a handshake.
    Segment,
    /// Only the parser can tell.
    Unusual,
    Syn,
    SynAck,
    Reset,
    Tunnel,
    Datagram,
    IcmpError,
}

/// Not an enum with data: the compiler computes with a variant's unset fields, which the verifier refuses.
struct Look {
    shows: Shows,
    /// The server's.
    port: u16,
    /// In TCP, the source port and the destination port.
    ports: u32,
    /// The sequence number of the SYN that it is or answers.
    number: u32,
    /// The offset of a tunnel's inner IP header, or of the one that an ICMP error quotes.
    inner: u64,
}

impl Look {
    const NOTHING: Self = Self { shows: Shows::Nothing, port: 0, ports: 0, number: 0, inner: 0 };
    const UNUSUAL: Self = Self { shows: Shows::Unusual, ..Self::NOTHING };

    #[inline(always)]
    fn tunnel(inner: u32) -> Self {
        Self { shows: Shows::Tunnel, inner: inner.into(), ..Self::NOTHING }
    }
}

/// What a packet may be, of all that is followed.
pub struct Interest {
    pub may_be_handshake: bool,
    pub may_be_datagram: bool,
    pub may_be_of_connection: bool,
    /// The offset of that datagram's or segment's IP header.
    pub offset: u64,
    /// Those of [`Position`].
    pub flags: u32,
}

#[inline(always)]
pub fn interest(buffer: Buffer, headers: Headers, point: u8, opening: Opening) -> Interest {
    let (Look { shows, port, ports, number, inner }, offset) = match InPlace::is_allowed() {
        true => look_inside::<InPlace>(headers.start),
        false => look_inside::<Copied>(headers.start),
    };
    let is_bare = offset == 0;
    let flags = if is_bare { 0 } else { Position::IN_TUNNEL };
    let mut interest =
        Interest { may_be_handshake: false, may_be_datagram: false, may_be_of_connection: false, offset, flags };
    // A tunnel's device shows its segments again, bare.
    let sees_connections = follow::has_connections()
        && (point == point::DROPPED || is_bare && matches!(point, point::RECEIVED | point::SENT));
    let is_selected = |is_after_nat: bool| {
        follow::may_select(port) || is_after_nat && is_bare && follow::may_select(buffer.original_port())
    };
    match shows {
        Shows::Segment => {}
        Shows::Syn | Shows::SynAck | Shows::Reset if follow::has_tcp() => {
            let may_open = match (shows, opening) {
                (Shows::Syn, Opening::BeforeNat) | (Shows::SynAck, Opening::AtDrop) => is_selected(false),
                (Shows::Syn, Opening::AfterNat | Opening::AtDrop) => is_selected(true),
                _ => false,
            };
            let is_followed =
                || follow::syn_of(number).is_some_and(|it| it.is_established == 0 || shows != Shows::Reset);
            interest.may_be_handshake = may_open || !gate::is_idle() && is_followed();
        }
        Shows::Datagram if follow::has_udp() => {
            let may_be_datagram = gate::has_datagrams()
                || match opening {
                    Opening::BeforeNat => is_selected(false),
                    Opening::AfterNat => is_selected(true),
                    Opening::AtDrop => true,
                    Opening::Never => false,
                };
            return Interest { may_be_datagram, ..interest };
        }
        Shows::IcmpError => {
            return Interest {
                may_be_handshake: follow::has_tcp(),
                may_be_datagram: gate::has_datagrams(),
                may_be_of_connection: sees_connections && is_bare,
                offset: offset + inner,
                flags: flags | Position::QUOTED,
            };
        }
        _ => return Interest { may_be_handshake: shows == Shows::Unusual && follow::has_tcp(), ..interest },
    }
    Interest {
        may_be_of_connection: sees_connections
            && connections::may_be_selected(buffer, point, ports, shows == Shows::Reset),
        ..interest
    }
}

/// With the offset of the IP header that it is about: 0, or that of a tunnel's inner one.
#[inline(always)]
fn look_inside<W: Words>(start: u64) -> (Look, u64) {
    let outer = look::<W>(start);
    if outer.shows == Shows::Tunnel { (look::<W>(start + outer.inner), outer.inner) } else { (outer, 0) }
}

#[inline(always)]
fn look<W: Words>(address: u64) -> Look {
    let ip = W::at(address);
    let (protocol, start, words) = match ip.byte(0) {
        0x45 => (ip.byte(9), 20, ip.from(address, 5)),
        0x60..=0x6f => (ip.byte(6), 40, ip.from(address, 10)),
        0x46..=0x4f => return Look::UNUSUAL,
        _ => return Look::NOTHING,
    };
    transport(&words, protocol, start)
}

/// `words` follow an IP header of `start` bytes.
#[inline(always)]
fn transport(words: &impl Words, protocol: u8, start: u32) -> Look {
    const ETHERNET: u32 = 14;
    let port = || u32::from_be(words.word(0)) as u16;
    if protocol == TCP {
        let flags = words.byte(13);
        let ports = u32::from_be(words.word(0));
        if flags & (SYN | RST) == 0 {
            return Look { shows: Shows::Segment, ports, ..Look::NOTHING };
        }
        let (sequence, acknowledged) = (words.word(1), words.word(2));
        let number = u32::from_be(if flags & ACK == 0 { sequence } else { acknowledged });
        return match flags & (SYN | RST | ACK) {
            SYN => Look { shows: Shows::Syn, port: port(), ports, number, inner: 0 },
            both if both == SYN | ACK => Look {
                shows: Shows::SynAck,
                port: (ports >> 16) as u16,
                ports,
                number: number.wrapping_sub(1),
                inner: 0,
            },
            _ => Look { shows: Shows::Reset, ports, number: number.wrapping_sub(1), ..Look::NOTHING },
        };
    }
    match protocol {
        UDP => match follow::tunnel_on_port(port()) {
            tunnel::VXLAN => Look::tunnel(start + 16 + ETHERNET),
            tunnel::GENEVE => {
                let [options, _, carried @ ..] = words.word(2).to_ne_bytes();
                let ethernet = if matches!(carried, [0x08, 0x00] | [0x86, 0xdd]) { 0 } else { ETHERNET };
                Look::tunnel(start + 16 + u32::from(options & 0x3f) * 4 + ethernet)
            }
            _ => Look { shows: Shows::Datagram, port: port(), ..Look::NOTHING },
        },
        IPV6_FRAGMENT if start == 40 && words.byte(0) == UDP => {
            Look { shows: Shows::Datagram, port: u32::from_be(words.word(2)) as u16, ..Look::NOTHING }
        }
        ICMP | ICMPV6 => match (protocol, words.byte(0)) {
            (ICMP, 3 | 11 | 12) | (ICMPV6, 1..=4) => {
                Look { shows: Shows::IcmpError, inner: u64::from(start) + 8, ..Look::NOTHING }
            }
            _ => Look::NOTHING,
        },
        IPV4_IN_IP | IPV6_IN_IP => Look::tunnel(start),
        _ => Look::UNUSUAL,
    }
}
