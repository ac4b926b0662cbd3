//! The options of the targets that the evaluator knows.

use std::net::IpAddr;

use model::net::Family;

use super::{Extension, UNPRINTED, named_bits, string};

const ANSWERS_OF_IPV4: &str = "icmp-net-unreachable icmp-host-unreachable icmp-proto-unreachable icmp-port-unreachable \
                               echo-reply icmp-net-prohibited icmp-host-prohibited tcp-reset icmp-admin-prohibited";
const ANSWERS_OF_IPV6: &str = "icmp6-no-route icmp6-adm-prohibited icmp6-not-neighbour icmp6-addr-unreachable \
                               icmp6-port-unreachable echo-reply tcp-reset icmp6-policy-fail icmp6-reject-route";

/// `None` for a target or a revision that is not known.
pub fn options(it: &Extension, family: Family) -> Option<String> {
    Some(match (&*it.name, it.revision) {
        ("REJECT", 0) => {
            let answers = if family == Family::Ipv4 { ANSWERS_OF_IPV4 } else { ANSWERS_OF_IPV6 };
            format!(" --reject-with {}", answers.split_whitespace().nth(it.u32(0)? as usize)?)
        }
        ("MARK", 2) => format!(" --set-xmark {:#x}/{:#x}", it.u32(0)?, it.u32(4)?),
        // Revision 2 can also shift the mark.
        ("CONNMARK", 1 | 2) if it.revision == 1 || it.u8(13)? == 0 => {
            let (value, of_connection, of_packet) = (it.u32(0)?, it.u32(4)?, it.u32(8)?);
            match it.u8(if it.revision == 1 { 12 } else { 14 })? {
                0 => format!(" --set-xmark {value:#x}/{of_connection:#x}"),
                1 => format!(" --save-mark --nfmask {of_packet:#x} --ctmask {of_connection:#x}"),
                _ => format!(" --restore-mark --nfmask {of_packet:#x} --ctmask {of_connection:#x}"),
            }
        }
        ("DNAT" | "SNAT" | "MASQUERADE" | "REDIRECT", 0..=2) => nat(it, family)?,
        ("NOTRACK" | "TRACE", _) => String::new(),
        ("CT", _) if it.u16(0)? & 3 != 0 => " --notrack".into(),
        ("CT", _) if it.info.iter().all(|byte| *byte == 0) => String::new(),
        ("LOG", 0) => {
            let prefix =
                Some(it.text(2, 30)?).filter(|it| !it.is_empty()).map(|it| format!(" --log-prefix {}", string(&it)));
            prefix.unwrap_or_default() + if (it.u8(0)?, it.u8(1)?) == (4, 0) { "" } else { UNPRINTED }
        }
        _ => return None,
    })
}

fn nat(it: &Extension, family: Family) -> Option<String> {
    const MAP_IPS: u32 = 1;
    const PROTO_SPECIFIED: u32 = 2;
    const PROTO_OFFSET: u32 = 32;
    // IPv4's first revision has a list of one range, with addresses of its own size.
    let (flags_at, ips_at, ports_at) =
        if family == Family::Ipv4 && it.revision == 0 { (4, [8, 12], 16) } else { (0, [4, 20], 36) };
    let flags = it.u32(flags_at).filter(|flags| flags & PROTO_OFFSET == 0)?;
    let range = |first: String, last: String| if first == last { first } else { format!("{first}-{last}") };
    let port = |at| it.u16(at).map(|port| u16::from_be(port).to_string());
    let ports = (flags & PROTO_SPECIFIED != 0).then_some(range(port(ports_at)?, port(ports_at + 2)?));
    let ip = |at| it.ip(at, family).as_ref().map(IpAddr::to_string);
    let ips = if flags & MAP_IPS == 0 { String::new() } else { range(ip(ips_at[0])?, ip(ips_at[1])?) };
    let to = match (&*it.name, ports) {
        ("MASQUERADE" | "REDIRECT", ports) => ports.map(|ports| format!(" --to-ports {ports}")).unwrap_or_default(),
        (name, ports) => {
            let ips = if ports.is_some() && ips.contains(':') { format!("[{ips}]") } else { ips };
            let ports = ports.map(|ports| format!(":{ports}")).unwrap_or_default();
            format!(" --to-{} {ips}{ports}", if name == "DNAT" { "destination" } else { "source" })
        }
    };
    Some(to + &named_bits(flags, &[(4, " --random"), (16, " --random-fully"), (8, " --persistent")]).concat())
}
