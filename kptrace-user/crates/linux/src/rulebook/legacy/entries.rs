//! A legacy table as the kernel holds it. The offsets are those of `ip_tables.h`, `ip6_tables.h` and
//! `x_tables.h`, on a 64-bit machine.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use model::{
    facts::rules::TableId,
    net::{Family, Hook},
    text,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use smol_str::SmolStr;

use crate::rulebook::xtables::Extension;

const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME_SIZE: usize = 32;
/// `ipt_get_entries` up to its first entry.
const ENTRIES_HEADER: usize = 40;
/// `xt_entry_match` and `xt_entry_target` up to their data.
const EXTENSION_HEADER: usize = 32;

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

pub struct Blob {
    family: Family,
    info: Info,
    bytes: Vec<u8>,
}

pub struct Entry<'a> {
    pub chain: SmolStr,
    pub place: Place,
    /// Its `ipt_ip` or `ip6t_ip6`.
    pub head: &'a [u8],
    /// Its matches, and then its target from `target_at` on.
    extensions: &'a [u8],
    target_at: usize,
    pub target: Target<'a>,
    pub packets: u64,
    /// The offset of the next entry.
    pub end: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// It heads a user's chain, and holds its name.
    Name,
    /// With its position.
    Rule(usize),
    /// A user's chain has one too, which returns.
    Policy,
}

pub enum Target<'a> {
    Verdict(&'static str),
    /// Of the entry to go on at.
    Offset(usize),
    Extension(Extension<'a>),
}

impl Blob {
    pub fn read(table: &TableId) -> io::Result<Self> {
        // Asking for a table that does not exist would create it.
        let family = table.family.ip_family().filter(|family| super::tables(*family).contains(table));
        let family = family.ok_or(io::ErrorKind::NotFound)?;
        let (domain, level) = match family {
            Family::Ipv4 => (AddressFamily::INET, libc::SOL_IP),
            Family::Ipv6 => (AddressFamily::INET6, libc::SOL_IPV6),
        };
        let socket = net::socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let mut info = Info::default();
        info.name.iter_mut().zip(table.name.bytes()).for_each(|(slot, byte)| *slot = byte);
        get_option(&socket, level, SO_GET_INFO, bytemuck::bytes_of_mut(&mut info))?;
        let mut bytes = [&info.name[..], &info.size.to_ne_bytes()].concat();
        bytes.resize(ENTRIES_HEADER + info.size as usize, 0);
        match get_option(&socket, level, SO_GET_ENTRIES, &mut bytes) {
            // Its size has changed between the two calls.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(io::Error::new(io::ErrorKind::Interrupted, "the rules keep changing"))
            }
            result => result.map(|()| Self { family, info, bytes }),
        }
    }

    pub fn entries(&self) -> io::Result<Vec<Entry<'_>>> {
        parse(self.family, &self.info, &self.bytes[ENTRIES_HEADER..])
            .ok_or_else(|| io::Error::other("the table is malformed"))
    }
}

impl Entry<'_> {
    pub fn matches(&self) -> Option<Vec<Extension<'_>>> {
        let (mut rest, mut matches) = (&self.extensions[..self.target_at], Vec::new());
        while let Some(size) = rest.first_chunk() {
            let one;
            (one, rest) = rest.split_at_checked(u16::from_ne_bytes(*size).into())?;
            matches.push(extension(one)?);
        }
        Some(matches)
    }

    pub fn stops(&self) -> bool {
        match &self.target {
            Target::Verdict(verdict) => *verdict == "DROP",
            Target::Extension(extension) => extension.name == "REJECT",
            Target::Offset(_) => false,
        }
    }

    /// It differs for another rule.
    pub fn identity(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.head, self.extensions))
    }
}

fn get_option(socket: &OwnedFd, level: i32, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let mut length = buffer.len() as libc::socklen_t;
    // SAFETY: The kernel reads and writes at most `length` bytes of the buffer.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn extension(bytes: &[u8]) -> Option<Extension<'_>> {
    let (header, info) = bytes.split_first_chunk::<EXTENSION_HEADER>()?;
    Some(Extension { name: text::from_c(&header[2..31]), revision: header[31], info })
}

fn parse<'a>(family: Family, info: &Info, bytes: &'a [u8]) -> Option<Vec<Entry<'a>>> {
    // Where an entry has its `target_offset`, which `next_offset` follows, and its counters.
    let (offsets_at, counters_at) = if family == Family::Ipv4 { (88, 96) } else { (140, 152) };
    let is_valid = |hook: &Hook| info.valid_hooks >> *hook as u32 & 1 == 1;
    let (mut entries, mut chain, mut position, mut at) = (Vec::<Entry>::new(), SmolStr::default(), 0, 0);
    while at < bytes.len() {
        let number = |offset: usize| Some(usize::from(u16::from_ne_bytes(*bytes.get(at + offset..)?.first_chunk()?)));
        let entry = bytes.get(at..at + number(offsets_at + 2)?)?;
        let (counters, extensions) = entry.get(counters_at..)?.split_first_chunk::<16>()?;
        let target_at = number(offsets_at)?.checked_sub(counters_at + 16)?;
        let target = extension(extensions.get(target_at..)?)?;
        let hook = Hook::ALL.into_iter().filter(is_valid).find(|hook| info.hook_entry[*hook as usize] as usize == at);
        let is_name = target.name == "ERROR";
        if let Some(name) = hook.map(|hook| hook.name().into()).or(is_name.then(|| text::from_c(target.info))) {
            entries.last_mut().into_iter().for_each(|last| last.place = Place::Policy);
            (chain, position) = (name.into(), 0);
        }
        position += usize::from(!is_name);
        let target =
            match target.name.is_empty().then(|| target.info.first_chunk().map(|code| i32::from_ne_bytes(*code))) {
                None => Target::Extension(target),
                Some(code) => match code? {
                    offset @ 0.. => Target::Offset(offset as usize),
                    -1 => Target::Verdict("DROP"),
                    -2 => Target::Verdict("ACCEPT"),
                    -5 => Target::Verdict("RETURN"),
                    _ => Target::Verdict("QUEUE"),
                },
            };
        at += entry.len();
        let (place, packets) =
            (if is_name { Place::Name } else { Place::Rule(position) }, u64::from_ne_bytes(*counters.first_chunk()?));
        entries.push(Entry {
            chain: chain.clone(),
            place,
            head: &entry[..offsets_at - 4],
            extensions,
            target_at,
            target,
            packets,
            end: at,
        });
    }
    // The table ends with the name of a chain that does not exist.
    entries.pop_if(|last| last.place == Place::Name);
    Some(entries)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(target: &str, data: &[u8], packets: u64) -> Vec<u8> {
        let mut entry = vec![0; 112 + EXTENSION_HEADER + 32];
        entry[88..92].copy_from_slice(bytemuck::bytes_of(&[112u16, 176]));
        entry[96..104].copy_from_slice(&packets.to_ne_bytes());
        entry[114..][..target.len()].copy_from_slice(target.as_bytes());
        entry[112 + EXTENSION_HEADER..][..data.len()].copy_from_slice(data);
        entry
    }

    /// INPUT has an accept, a drop and the policy DROP. The chain `mine` has a reject.
    fn filter() -> (Info, Vec<u8>) {
        let (accept, drop) = ((-2i32).to_ne_bytes(), (-1i32).to_ne_bytes());
        let entries = [
            entry("", &accept, 1),
            entry("", &drop, 2),
            entry("", &drop, 3),
            entry("ERROR", b"mine", 0),
            entry("REJECT", &[], 4),
            entry("", &(-5i32).to_ne_bytes(), 0),
            entry("ERROR", b"ERROR", 0),
        ];
        let info = Info { valid_hooks: 2, underflow: [0, 2 * 176, 0, 0, 0], ..Info::default() };
        (info, entries.concat())
    }

    #[test]
    fn each_rule_that_stops_packets_has_its_place_and_count() {
        let (info, bytes) = filter();
        let entries = parse(Family::Ipv4, &info, &bytes).unwrap();
        let found: Vec<_> =
            entries.iter().filter(|it| it.stops()).map(|it| (it.chain.as_str(), it.place, it.packets)).collect();
        assert_eq!(found, [("INPUT", Place::Rule(2), 2), ("INPUT", Place::Policy, 3), ("mine", Place::Rule(1), 4)]);
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn a_table_cut_inside_an_entry_is_refused(length in 0usize..880) {
            let (info, entries) = filter();
            prop_assert_eq!(parse(Family::Ipv4, &info, &entries[..length]).is_some(), length % 176 == 0);
        }
    }
}
