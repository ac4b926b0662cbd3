//! NodePorts that the kernel may also choose as the source port of an outgoing connection.

use std::{collections::BTreeSet, fs, ops::RangeInclusive};

use model::text;

use super::{Note, NoteCode};

/// The default of the API server's `--service-node-port-range`.
const USUAL_NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

/// Both settings are named for IPv4, and hold for IPv6 too.
pub struct Ephemeral {
    range: RangeInclusive<u16>,
    reserved: BTreeSet<u16>,
}

impl Ephemeral {
    pub fn read() -> Option<Self> {
        let read = |name| fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).ok();
        Self::parse(&read("ip_local_port_range")?, &read("ip_local_reserved_ports")?)
    }

    fn parse(range: &str, reserved: &str) -> Option<Self> {
        let span = |text: &str, separator| {
            let (first, last) = text.split_once(separator).unwrap_or((text, text));
            Some(first.trim().parse::<u16>().ok()?..=last.trim().parse().ok()?)
        };
        let reserved: Option<Vec<_>> = reserved.trim().split_terminator(',').map(|item| span(item, '-')).collect();
        Some(Self { range: span(range, '\t')?, reserved: reserved?.into_iter().flatten().collect() })
    }

    pub fn may_choose(&self, port: u16) -> bool {
        self.range.contains(&port) && !self.reserved.contains(&port)
    }

    pub fn note(&self, node_ports: impl Iterator<Item = u16>) -> Option<Note> {
        let exposed: BTreeSet<_> = node_ports.filter(|port| self.may_choose(*port)).collect();
        if exposed.is_empty() {
            return None;
        }
        // The setting is replaced as a whole, so what is reserved already must be named again.
        let mut reserved = &self.reserved | &exposed;
        // The whole range covers future Services too, if the kernel can spare it.
        if exposed.iter().any(|port| USUAL_NODE_PORTS.contains(port)) && self.range.len() > 4 * USUAL_NODE_PORTS.len() {
            reserved.extend(USUAL_NODE_PORTS);
        }
        let summary = format!(
            "ip_local_port_range is {}-{}, and ip_local_reserved_ports leaves out {} in it. An outgoing connection that gets such a source port may fail. This reserves them until the next boot; a file in /etc/sysctl.d makes it last.",
            self.range.start(),
            self.range.end(),
            text::count(exposed.len(), "NodePort"),
        );
        let command = format!("sysctl -w net.ipv4.ip_local_reserved_ports={}", spans(reserved));
        Some(Note { code: NoteCode::EphemeralOverlap, summary, command: Some(command) })
    }
}

/// "80,8100-8102", as the kernel takes it.
fn spans(ports: BTreeSet<u16>) -> String {
    let ports = Vec::from_iter(ports);
    let span = |run: &[u16]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    ports.chunk_by(|port, next| port + 1 == *next).map(span).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserves(range: &str, reserved: &str, node_ports: &[u16]) -> Option<String> {
        let command = Ephemeral::parse(range, reserved).unwrap().note(node_ports.iter().copied())?.command.unwrap();
        Some(command.split_once('=').unwrap().1.into())
    }

    #[test]
    fn ports_outside_the_range_or_reserved_are_safe() {
        assert_eq!(reserves("32768\t60999\n", "\n", &[30465]), None);
        assert_eq!(reserves("1024\t65535\n", "80,30000-32767\n", &[30465]), None);
    }

    #[test]
    fn the_command_keeps_what_is_reserved_and_leaves_ports_to_choose() {
        assert_eq!(reserves("1024\t65535\n", "9000\n", &[8100, 30465]).unwrap(), "8100,9000,30000-32767");
        assert_eq!(reserves("30000\t33000\n", "\n", &[30465, 30466]).unwrap(), "30465-30466");
    }
}
