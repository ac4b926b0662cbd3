//! The addresses, times and names that all the formats share.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use jiff::Timestamp;
use model::{coverage, dns, event, facts, net, time};
use schemars::JsonSchema;
use smol_str::SmolStr;

use crate::frozen::Set;

frozen! {
    #[derive(JsonSchema)]
    struct Address = net::Address {
        ip: IpAddr,
        port: u16,
    }

    struct Tuple = net::Tuple {
        source: Address,
        destination: Address,
    }

    #[derive(JsonSchema)]
    #[schemars(inline)]
    enum Protocol = net::Protocol { Tcp, Udp, #[schemars(skip)] #[serde(other)] Sctp, }

    newtype ResponseCode(u8) = dns::ResponseCode;

    enum Family = net::Family { Ipv4, Ipv6, }

    /// A netfilter hook, in the kernel's order.
    #[derive(JsonSchema)]
    enum Hook = net::Hook {
        #[serde(rename = "PREROUTING")] Prerouting,
        #[serde(rename = "INPUT")] Input,
        #[serde(rename = "FORWARD")] Forward,
        #[serde(rename = "OUTPUT")] Output,
        #[serde(rename = "POSTROUTING")] Postrouting,
    }

    /// A packet's firewall mark.
    #[derive(JsonSchema)]
    newtype Mark(u32) = net::Mark;
    newtype Namespace(u32) = net::Namespace;
    newtype SocketId(u64) = net::SocketId;
    newtype Moment(u64) = time::Moment;

    struct Clock = time::Clock {
        moment: Moment,
        wall: Timestamp,
    }

    #[derive(JsonSchema)]
    enum TunnelKind = event::TunnelKind { Vxlan, Geneve, Ipip, }

    #[derive(JsonSchema)]
    #[schemars(inline)]
    enum Backend = facts::rules::Backend { Nftables, IptablesNft, IptablesLegacy, }

    #[derive(JsonSchema)]
    #[schemars(inline)]
    enum TableFamily = facts::rules::TableFamily { Inet, Ip, Ip6, Netdev, Bridge, }

    #[derive(JsonSchema)]
    struct ObjectName = facts::ObjectName {
        namespace: SmolStr,
        name: SmolStr,
    }

    #[derive(JsonSchema)]
    #[schemars(inline)]
    enum Source = facts::cluster::Source { Api, File, #[serde(other)] Rules, }

    #[derive(JsonSchema)]
    #[schemars(inline)]
    struct Process = facts::node::Process {
        pid: u32,
        process: String,
    }

    #[derive(Default)]
    #[serde(default)]
    struct Coverage = coverage::Coverage {
        #[serde(default = "tcp_alone")]
        protocols: Vec<Protocol>,
        ports: Vec<RangeInclusive<u16>>,
        addresses: Set<Address>,
        from: Vec<IpNet>,
        not_from: Vec<IpNet>,
        to: Vec<IpNet>,
        own: Vec<IpAddr>,
        tunnel_ports: Vec<u16>,
    }
}

/// What a release follows that does not say.
pub fn tcp_alone() -> Vec<Protocol> {
    vec![Protocol::Tcp]
}
