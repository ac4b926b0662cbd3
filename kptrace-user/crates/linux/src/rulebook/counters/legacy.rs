//! The counters of iptables-legacy, from the kernel itself: starting `iptables-save` every second would
//! be dear. The offsets are those of `ip_tables.h`, `ip6_tables.h` and `x_tables.h`, on a 64-bit machine.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use model::{
    facts::{
        counter::RulePlace,
        rules::{Backend, TableId},
    },
    net::{Family, Hook},
    text,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::Reading;
use crate::rulebook::legacy;

const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME_SIZE: usize = 32;
/// `ipt_get_entries` up to its first entry.
const ENTRIES_HEADER: usize = 40;
/// `xt_entry_target` up to its data.
const TARGET_HEADER: usize = 32;

/// `ipt_getinfo`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Info {
    name: [u8; NAME_SIZE],
    valid_hooks: u32,
    /// The offset of each base chain's first entry, and of its policy.
    hook_entry: [u32; 5],
    underflow: [u32; 5],
    num_entries: u32,
    size: u32,
}

pub fn tables() -> Vec<TableId> {
    let of = |family| {
        legacy::tables(family).into_iter().map(move |name| TableId::new(Backend::IptablesLegacy, family, &name))
    };
    Family::BOTH.into_iter().flat_map(of).collect()
}

pub fn read(table: &TableId) -> io::Result<Vec<Reading>> {
    // Asking for a table that does not exist would create it.
    let family = table.family.ip_family().filter(|_| tables().contains(table)).ok_or(io::ErrorKind::NotFound)?;
    let (domain, level) = match family {
        Family::Ipv4 => (AddressFamily::INET, libc::SOL_IP),
        Family::Ipv6 => (AddressFamily::INET6, libc::SOL_IPV6),
    };
    let socket = net::socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut info = Info::default();
    info.name.iter_mut().zip(table.name.bytes()).for_each(|(slot, byte)| *slot = byte);
    get_option(&socket, level, SO_GET_INFO, bytemuck::bytes_of_mut(&mut info))?;
    let mut entries = [&info.name[..], &info.size.to_ne_bytes()].concat();
    entries.resize(ENTRIES_HEADER + info.size as usize, 0);
    get_option(&socket, level, SO_GET_ENTRIES, &mut entries)?;
    parse(table, family, &info, &entries[ENTRIES_HEADER..]).ok_or_else(|| io::Error::other("the table is malformed"))
}

fn get_option(socket: &OwnedFd, level: i32, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let mut length = buffer.len() as libc::socklen_t;
    // SAFETY: The kernel reads and writes at most `length` bytes of the buffer.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn parse(table: &TableId, family: Family, info: &Info, entries: &[u8]) -> Option<Vec<Reading>> {
    // Where an entry has its `target_offset`, which `next_offset` follows, and its counters.
    let (offsets_at, counters_at) = if family == Family::Ipv4 { (88, 96) } else { (140, 152) };
    let hook_at = |offsets: &[u32; 5], at: usize| {
        Hook::ALL
            .into_iter()
            .find(|hook| info.valid_hooks >> *hook as u32 & 1 == 1 && offsets[*hook as usize] as usize == at)
    };
    let (mut readings, mut chain, mut position, mut at) = (Vec::new(), table.chain(""), 0, 0);
    while at < entries.len() {
        let number = |offset: usize| Some(usize::from(u16::from_ne_bytes(*entries.get(at + offset..)?.first_chunk()?)));
        let entry = entries.get(at..at + number(offsets_at + 2)?)?;
        let (header, data) = entry.get(number(offsets_at)?..)?.split_at_checked(TARGET_HEADER)?;
        if let Some(hook) = hook_at(&info.hook_entry, at) {
            (chain, position) = (table.chain(hook.name()), 0);
        }
        position += 1;
        let is_verdict = match &*text::from_c(&header[2..]) {
            // Such an entry heads a user's chain, and holds its name.
            "ERROR" => {
                (chain, position) = (table.chain(&text::from_c(data)), 0);
                false
            }
            "" => i32::from_ne_bytes(*data.first_chunk()?) == -libc::NF_DROP - 1,
            name => name == "REJECT",
        };
        if is_verdict {
            let (packets, matches) = entry.get(counters_at..)?.split_first_chunk::<16>()?;
            readings.push(Reading {
                place: RulePlace {
                    chain: chain.clone(),
                    position: hook_at(&info.underflow, at).is_none().then_some(position),
                },
                identity: BuildHasherDefault::<DefaultHasher>::new().hash_one((&entry[..offsets_at], matches)),
                packets: u64::from_ne_bytes(*packets.first_chunk()?),
            });
        }
        at += entry.len();
    }
    Some(readings)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(target: &str, data: &[u8], packets: u64) -> Vec<u8> {
        let mut entry = vec![0; 112 + TARGET_HEADER + 32];
        entry[88..92].copy_from_slice(bytemuck::bytes_of(&[112u16, 176]));
        entry[96..104].copy_from_slice(&packets.to_ne_bytes());
        entry[114..][..target.len()].copy_from_slice(target.as_bytes());
        entry[112 + TARGET_HEADER..][..data.len()].copy_from_slice(data);
        entry
    }

    /// INPUT has an accept, a drop and the policy DROP. The chain `mine` has a reject.
    fn filter() -> (TableId, Info, Vec<u8>) {
        let (accept, drop) = ((-2i32).to_ne_bytes(), (-1i32).to_ne_bytes());
        let entries = [
            entry("", &accept, 1),
            entry("", &drop, 2),
            entry("", &drop, 3),
            entry("ERROR", b"mine", 0),
            entry("REJECT", &[], 4),
        ];
        let info = Info { valid_hooks: 2, underflow: [0, 2 * 176, 0, 0, 0], ..Info::default() };
        (TableId::new(Backend::IptablesLegacy, Family::Ipv4, "filter"), info, entries.concat())
    }

    #[test]
    fn each_rule_that_stops_packets_has_its_place_and_count() {
        let (table, info, entries) = filter();
        let readings = parse(&table, Family::Ipv4, &info, &entries).unwrap();
        let found: Vec<_> =
            readings.iter().map(|it| (it.place.chain.name.as_str(), it.place.position, it.packets)).collect();
        assert_eq!(found, [("INPUT", Some(2), 2), ("INPUT", None, 3), ("mine", Some(1), 4)]);
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn a_table_cut_inside_an_entry_is_refused(length in 0usize..880) {
            let (table, info, entries) = filter();
            prop_assert_eq!(parse(&table, Family::Ipv4, &info, &entries[..length]).is_some(), length % 176 == 0);
        }
    }
}
