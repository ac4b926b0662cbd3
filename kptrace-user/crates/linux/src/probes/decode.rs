//! Turns the probes' raw records into the engine's inputs.

use std::collections::HashMap;

use bytes::Bytes;
use kptrace_ebpf::event::{self, Event, Flow, conntrack, datagram_flag, kind, lack, point, selected, tunnel};
use model::{
    dns,
    event::{
        Conntrack, Device, Drop, FailedConnect, IcmpError, Lack, OuterHeader, Packet, PacketEvent, Place, Selected,
        Tunnel, TunnelKind, Udp,
    },
    facts::node::Process,
    input::Input,
    net::{Address, Family, Hook, Mark, Namespace, SocketId, Tuple},
    text,
    time::Moment,
};
use smol_str::SmolStr;

use super::{addresses, incident};
use crate::node::links;

/// Each with the moment at which it happened.
pub fn input(bytes: &[u8], drop_reasons: &HashMap<u32, SmolStr>) -> Option<(Moment, Input)> {
    const EVENT: usize = size_of::<Event>();
    const FAILED_CONNECT: usize = size_of::<event::FailedConnect>();
    const INCIDENT: usize = size_of::<kptrace_ebpf::incident::Incident>();
    match bytes.len() {
        EVENT => event(bytes, drop_reasons).map(|event| (event.time, Input::Packet(event))),
        FAILED_CONNECT => failed_connect(bytes).map(|failed| (failed.time, Input::Connect(failed))),
        INCIDENT => incident::decode(bytes, drop_reasons).map(|it| (it.time, Input::Incident(it.into()))),
        _ => None,
    }
}

fn failed_connect(bytes: &[u8]) -> Option<FailedConnect> {
    let failed: event::FailedConnect = bytemuck::try_pod_read_unaligned(bytes).ok()?;
    Some(FailedConnect {
        time: Moment(failed.time),
        namespace: Namespace(failed.namespace),
        tuple: tuple(&failed.flow)?,
        mark: Mark(failed.mark),
        lack: if failed.lack == lack::ROUTE { Lack::Route } else { Lack::SourcePort },
        process: Process { pid: failed.pid, process: text::from_c(&failed.process).into() },
    })
}

fn event(bytes: &[u8], drop_reasons: &HashMap<u32, SmolStr>) -> Option<PacketEvent> {
    let event: &Event = &bytemuck::try_pod_read_unaligned(bytes).ok()?;
    let hook = Hook::ALL.get(usize::from(event.hook)).copied();
    let headers = event.headers.get(..event.headers_length as usize)?;
    let tuple = self::tuple(&event.packet.flow)?;
    let packet = match event.packet.kind {
        kind::SYN => Packet::Syn,
        kind::SYN_ACK => Packet::SynAck,
        kind::RESET => Packet::Reset,
        kind::CLIENT_RESET => Packet::ClientReset,
        kind::DATAGRAM if event.datagram.flags & datagram_flag::REPLY != 0 => Packet::Reply,
        kind::DATAGRAM => Packet::Datagram,
        kind::ICMP_ERROR | kind::DATAGRAM_ERROR => Packet::IcmpError(IcmpError {
            sender: tuple.source.family().ip(&event.packet.icmp_sender)?,
            kind: event.packet.icmp_type,
            code: event.packet.icmp_code,
        }),
        _ => return None,
    };
    let transport = headers.get(usize::from(event.packet.transport_offset)..).unwrap_or_default();
    let is_udp = matches!(event.packet.kind, kind::DATAGRAM | kind::DATAGRAM_ERROR);
    let tunnel_kind = match event.packet.tunnel {
        tunnel::VXLAN => Some(TunnelKind::Vxlan),
        tunnel::GENEVE => Some(TunnelKind::Geneve),
        tunnel::IPIP => Some(TunnelKind::Ipip),
        _ => None,
    };
    Some(PacketEvent {
        time: Moment(event.time),
        place: match event.point {
            point::RECEIVED => Place::Received,
            point::HOOK_ENTERED => Place::Entered(hook?),
            point::HOOK_PASSED => Place::Passed(hook?),
            point::SENT => Place::Sent,
            point::DROPPED => Place::Dropped(drop(event, drop_reasons)),
            _ => return None,
        },
        namespace: (event.namespace != 0).then_some(Namespace(event.namespace)),
        buffer: addresses::buffer_id(event.buffer),
        sequence: event.sequence,
        packet,
        tuple,
        tunnel: tunnel_kind.zip(self::tuple(&event.packet.outer)).map(|(kind, tuple)| Tunnel {
            kind,
            outer: OuterHeader { tuple, id: u16::from_be(event.packet.outer_id) },
        }),
        origin: self::tuple(&event.origin),
        conntrack: conntrack(event.conntrack),
        input: device(&event.input),
        output: device(&event.output),
        mark: Mark(event.mark),
        selected: selected(event.selected),
        listener: (event.listener != 0).then_some(SocketId(event.listener)),
        server: self::tuple(&event.origin).filter(|_| packet == Packet::SynAck).and_then(|origin| {
            Some(Address { ip: origin.source.family().ip(&event.server)?, port: u16::from_be(event.server_port) })
        }),
        mss: transport.get(20..).filter(|_| !is_udp).and_then(mss),
        udp: is_udp.then(|| udp(&event.datagram, transport)),
        headers: Bytes::copy_from_slice(headers),
    })
}

fn udp(&event::Datagram { answers, count, drops, flags }: &event::Datagram, transport: &[u8]) -> Udp {
    let has = |flag| flags & flag != 0;
    Udp {
        answers,
        count,
        drops,
        is_fragment: has(datagram_flag::FRAGMENT),
        is_conntrack_reply: has(datagram_flag::CONNTRACK_REPLY),
        has_seen_reply: has(datagram_flag::SEEN_REPLY),
        dns: transport.get(8..).and_then(dns::Header::parse),
    }
}

fn drop(event: &Event, drop_reasons: &HashMap<u32, SmolStr>) -> Drop {
    let reason = drop_reasons.get(&event.drop_reason).filter(|_| event.drop_reason != 0).cloned();
    let may_be_for_mac = matches!(reason.as_deref(), None | Some("OTHERHOST")) && event.destination_mac != [0; 6];
    Drop {
        reason,
        location: addresses::code_location(event.drop_location),
        destination_mac: may_be_for_mac.then(|| links::mac(&event.destination_mac)),
    }
}

pub fn conntrack(state: u8) -> Conntrack {
    match state {
        conntrack::UNTRACKED => Conntrack::Untracked,
        conntrack::NEW => Conntrack::New,
        conntrack::CONFIRMED => Conntrack::Confirmed,
        conntrack::OPAQUE => Conntrack::Opaque,
        _ => Conntrack::None,
    }
}

pub fn selected(selection: u8) -> Selected {
    match selection {
        selected::YES => Selected::Yes,
        selected::IF_FAILING => Selected::IfFailing,
        _ => Selected::No,
    }
}

pub fn tuple(flow: &Flow) -> Option<Tuple> {
    let family = match flow.version {
        4 => Family::Ipv4,
        6 => Family::Ipv6,
        _ => return None,
    };
    Some(Tuple {
        source: Address { ip: family.ip(&flow.source)?, port: flow.source_port },
        destination: Address { ip: family.ip(&flow.destination)?, port: flow.destination_port },
    })
}

pub fn device(device: &event::Device) -> Option<Device> {
    (device.index != 0).then(|| Device {
        index: device.index,
        name: text::from_c(&device.name).into(),
        mtu: device.mtu,
    })
}

fn mss(mut options: &[u8]) -> Option<u16> {
    loop {
        options = match *options {
            [2, 4, high, low, ..] => return Some(u16::from_be_bytes([high, low])),
            [1, ..] => &options[1..],
            [3..=255, length @ 2..=255, ..] => options.get(usize::from(length)..)?,
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_mss_is_found_among_other_options() {
        assert_eq!(mss(&[1, 1, 4, 2, 2, 4, 5, 180]), Some(1460));
        assert_eq!(mss(&[0, 2, 4, 5, 180]), None);
        assert_eq!(mss(&[8, 0, 2, 4, 5, 180]), None);
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn headers_never_run_past_their_stated_length(
            bytes in prop::collection::vec(0u8..7, size_of::<Event>()),
            length in 0u32..200,
        ) {
            let mut event: Event = bytemuck::pod_read_unaligned(&bytes);
            (event.packet.flow.version, event.headers_length) = (4, length);
            if let Some(event) = super::event(bytemuck::bytes_of(&event), &HashMap::new()) {
                prop_assert_eq!(event.headers.len(), length as usize);
            }
        }
    }
}
