//! Prints the extensions of iptables, which the kernel holds as the C structures of its headers in both
//! backends. The offsets are those of a 64-bit machine.

mod matches;
mod targets;

use std::borrow::Cow;

use model::{facts::rules::TableFamily, net::Family, text};

/// Stands for options that are not known here. A match that has it is undecided.
pub const UNPRINTED: &str = " --…";

#[derive(Debug, PartialEq)]
pub struct Extension<'a> {
    pub name: Cow<'a, str>,
    pub revision: u8,
    pub info: &'a [u8],
}

impl Extension<'_> {
    /// With a space before it, as every part of a rule has here.
    pub fn match_text(&self, table: TableFamily) -> String {
        match table.ip_family() {
            Some(family) => matches::print(self, family).unwrap_or_else(|| format!(" -m {}{UNPRINTED}", self.word())),
            None => matches::print_ebtables(self).unwrap_or_else(|| format!(" --{}-…", self.word())),
        }
    }

    pub fn target_text(&self, table: TableFamily) -> String {
        match table.ip_family() {
            // A flag records that the rule was written so.
            Some(_) if self.name == "CT" && self.u16(0).is_some_and(|flags| flags & 2 != 0) => " -j NOTRACK".into(),
            Some(family) => {
                format!(" -j {}{}", self.word(), targets::options(self, family).unwrap_or(UNPRINTED.into()))
            }
            None if ["log", "nflog"].contains(&&*self.name) => format!(" --{}", self.name),
            None => format!(" -j {}{UNPRINTED}", self.word()),
        }
    }

    fn word(&self) -> String {
        self.name.replace(char::is_whitespace, "_")
    }

    fn bytes(&self, at: usize, length: usize) -> Option<&[u8]> {
        self.info.get(at..at + length)
    }

    fn u8(&self, at: usize) -> Option<u8> {
        self.info.get(at).copied()
    }

    fn u16(&self, at: usize) -> Option<u16> {
        Some(u16::from_ne_bytes(*self.info.get(at..)?.first_chunk()?))
    }

    fn u32(&self, at: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.info.get(at..)?.first_chunk()?))
    }

    fn text(&self, at: usize, length: usize) -> Option<Cow<'_, str>> {
        Some(text::from_c(self.info.get(at..(at + length).min(self.info.len()))?))
    }

    fn ip(&self, at: usize, family: Family) -> Option<std::net::IpAddr> {
        family.ip(self.info.get(at..)?)
    }
}

pub fn not(is_negated: bool) -> &'static str {
    if is_negated { " !" } else { "" }
}

/// The words of those bits that are set.
fn named_bits(bits: u32, names: &[(u32, &'static str)]) -> Vec<&'static str> {
    names.iter().filter(|(bit, _)| bits & bit != 0).map(|(_, name)| *name).collect()
}

/// In quotes, unless it is one plain word.
fn string(text: &str) -> String {
    if !text.is_empty() && text.chars().all(|next| next.is_ascii_alphanumeric() || "_-".contains(next)) {
        return text.into();
    }
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\'', "\\'"))
}

pub fn comment(text: &str) -> String {
    format!(" -m comment --comment {}", string(text))
}

pub fn network(address: &[u8], mask: &[u8]) -> Option<String> {
    let family = if address.len() == 4 { Family::Ipv4 } else { Family::Ipv6 };
    let (ip, mask) = (family.ip(address)?, family.ip(mask)?);
    Some(ipnet::ip_mask_to_prefix(mask).map_or(format!("{ip}/{mask}"), |length| format!("{ip}/{length}")))
}

/// A name, with a `+` if its mask leaves out the NUL. Empty if anything matches.
pub fn device(name: &[u8], mask: &[u8]) -> String {
    let (name, compared) =
        (text::from_c(name).replace(char::is_whitespace, "_"), mask.iter().filter(|byte| **byte != 0).count());
    if name.is_empty() || compared > name.len() || name.ends_with('+') { name } else { name + "+" }
}

pub fn masked(value: u32, mask: u32) -> String {
    if mask == u32::MAX { format!("{value:#x}") } else { format!("{value:#x}/{mask:#x}") }
}

pub fn tcp_flags(examined: u8, expected: u8) -> String {
    const NAMES: [(u32, &str); 8] =
        [(1, "FIN"), (2, "SYN"), (4, "RST"), (8, "PSH"), (16, "ACK"), (32, "URG"), (64, "ECN"), (128, "CWR")];
    let list = |bits: u8| if bits == 0 { "NONE".into() } else { named_bits(bits.into(), &NAMES).join(",") };
    format!("{} {}", list(examined), list(expected))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rules::{Listed, Table};

    use super::*;

    const NAMES: &str = "tcp udp multiport comment mark connmark conntrack state addrtype iprange physdev pkttype \
                         statistic limit hashlimit connlimit recent rpfilter nfacct ipvs ip ip6 mark_m REJECT MARK \
                         CONNMARK DNAT SNAT MASQUERADE REDIRECT CT LOG";

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn no_bytes_of_a_match_can_change_the_rules_target(
            name in prop::sample::select(NAMES.split_whitespace().collect::<Vec<_>>()),
            revision in 0..4u8,
            info in prop::collection::vec(prop_oneof![any::<u8>(), prop::sample::select(&b"\0\" -j\\\n"[..])], 0..300),
        ) {
            let extension = Extension { name: name.into(), revision, info: &info };
            for family in [TableFamily::Ip, TableFamily::Ip6, TableFamily::Bridge] {
                let table = Table::new("filter", Some(family), None, Vec::new(), Listed::default());
                let text = format!("-A INPUT{} -j mine", extension.match_text(family));
                prop_assert_eq!(table.parse(&text).target().map(String::from), Some("mine".into()), "{}", text);
                prop_assert!(!extension.target_text(family).is_empty());
            }
        }
    }
}
