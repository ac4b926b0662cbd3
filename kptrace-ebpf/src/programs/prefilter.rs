//! The hot path: rules out nearly every packet by a few words of its headers.
//!
//! It does not check that those words are inside the packet. If they are not, the parser would refuse
//! the packet too, so neither answer is wrong.

use kptrace_ebpf::event::tunnel;

use crate::{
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
    /// Neither part of a handshake, nor UDP, nor a tunnel.
    Nothing,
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
    /// The sequence number of the SYN that it is or answers.
    number: u32,
    /// The offset of a tunnel's inner IP header, or of the one that an ICMP error quotes.
    inner: u64,
}

impl Look {
    const NOTHING: Self = Self { shows: Shows::Nothing, port: 0, number: 0, inner: 0 };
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
    /// The offset of that datagram's IP header.
    pub offset: u64,
    /// Those of [`Position`].
    pub flags: u32,
}

#[inline(always)]
pub fn interest(buffer: Buffer, headers: Headers, opening: Opening) -> Interest {
    match InPlace::is_allowed() {
        true => prefilter::<InPlace>(buffer, headers.start, opening),
        false => prefilter::<Copied>(buffer, headers.start, opening),
    }
}

#[inline(always)]
fn prefilter<W: Words>(buffer: Buffer, start: u64, opening: Opening) -> Interest {
    let outer = look(W::at(start));
    let is_bare = outer.shows != Shows::Tunnel;
    let (offset, flags) = if is_bare { (0, 0) } else { (outer.inner, Position::IN_TUNNEL) };
    let Look { shows, port, number, inner } = if is_bare { outer } else { look(W::at(start + outer.inner)) };
    let handshake = |may_be_handshake| Interest { may_be_handshake, may_be_datagram: false, offset: 0, flags: 0 };
    match shows {
        Shows::Syn | Shows::SynAck | Shows::Reset if follow::has_tcp() => {}
        Shows::Datagram if follow::has_udp() => {
            let may_be_datagram = gate::has_datagrams()
                || match opening {
                    Opening::BeforeNat => follow::may_select(port),
                    Opening::AfterNat => {
                        follow::may_select(port) || is_bare && follow::may_select(buffer.original_port())
                    }
                    Opening::AtDrop => true,
                    Opening::Never => false,
                };
            return Interest { may_be_datagram, offset, flags, ..handshake(false) };
        }
        Shows::IcmpError => {
            let (offset, flags) = (offset + inner, flags | Position::QUOTED);
            return Interest { may_be_datagram: gate::has_datagrams(), offset, flags, ..handshake(follow::has_tcp()) };
        }
        _ => return handshake(shows == Shows::Unusual && follow::has_tcp()),
    }
    let may_open = match (shows, opening) {
        (Shows::Syn, Opening::BeforeNat) | (Shows::SynAck, Opening::AtDrop) => follow::may_select(port),
        (Shows::Syn, Opening::AfterNat | Opening::AtDrop) => {
            follow::may_select(port) || is_bare && follow::may_select(buffer.original_port())
        }
        _ => false,
    };
    handshake(may_open || !gate::is_idle() && follow::syn_of(number).is_some())
}

#[inline(always)]
fn look(words: impl Words) -> Look {
    match words.byte(0) {
        0x45 => transport(&words, words.byte(9), 5),
        0x60..=0x6f => transport(&words, words.byte(6), 10),
        0x46..=0x4f => Look::UNUSUAL,
        _ => Look::NOTHING,
    }
}

/// `first` is the index of the word that follows the IP header.
#[inline(always)]
fn transport(words: &impl Words, protocol: u8, first: usize) -> Look {
    const ETHERNET: u32 = 14;
    let (start, port) = (first as u32 * 4, || u32::from_be(words.word(first)) as u16);
    if protocol == TCP {
        let flags = words.byte(first * 4 + 13);
        if flags & (SYN | RST) == 0 {
            return Look::NOTHING;
        }
        let (sequence, acknowledged) = (words.word(first + 1), words.word(first + 2));
        let number = u32::from_be(if flags & ACK == 0 { sequence } else { acknowledged });
        return match flags & (SYN | RST | ACK) {
            SYN => Look { shows: Shows::Syn, port: port(), number, inner: 0 },
            both if both == SYN | ACK => {
                let port = (u32::from_be(words.word(first)) >> 16) as u16;
                Look { shows: Shows::SynAck, port, number: number.wrapping_sub(1), inner: 0 }
            }
            _ => Look { shows: Shows::Reset, number: number.wrapping_sub(1), ..Look::NOTHING },
        };
    }
    match protocol {
        UDP => match follow::tunnel_on_port(port()) {
            tunnel::VXLAN => Look::tunnel(start + 16 + ETHERNET),
            tunnel::GENEVE => {
                let [options, _, carried @ ..] = words.word(first + 2).to_ne_bytes();
                let ethernet = if matches!(carried, [0x08, 0x00] | [0x86, 0xdd]) { 0 } else { ETHERNET };
                Look::tunnel(start + 16 + u32::from(options & 0x3f) * 4 + ethernet)
            }
            _ => Look { shows: Shows::Datagram, port: port(), ..Look::NOTHING },
        },
        IPV6_FRAGMENT if first == 10 && words.byte(40) == UDP => {
            Look { shows: Shows::Datagram, port: u32::from_be(words.word(12)) as u16, ..Look::NOTHING }
        }
        ICMP | ICMPV6 => match (protocol, words.byte(first * 4)) {
            (ICMP, 3 | 11 | 12) | (ICMPV6, 1 | 3 | 4) => {
                Look { shows: Shows::IcmpError, inner: u64::from(start) + 8, ..Look::NOTHING }
            }
            _ => Look::NOTHING,
        },
        IPV4_IN_IP | IPV6_IN_IP => Look::tunnel(start),
        _ => Look::UNUSUAL,
    }
}
