//! Finds field offsets and enum names in the kernel's BTF.
//!
//! This is an index over the raw bytes and not a general parser, because building every one of the
//! kernel's 150,000 types, as the BTF crates do, takes much of the time allowed for starting.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use smol_str::SmolStr;

const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;
const POINTER: u32 = 2;
/// `volatile`, `const`, `restrict` and type tags.
const QUALIFIERS: [u32; 4] = [9, 10, 11, 18];

#[derive(Clone)]
pub struct Btf<'a> {
    /// The kernel's, then those of a module, whose offsets go on where the kernel's end.
    strings: Vec<&'a [u8]>,
    /// By id; `void` is 0.
    types: Vec<Type<'a>>,
    /// The ids of each kind.
    kinds: [Vec<u32>; 20],
}

#[derive(Clone, Copy, Default)]
struct Type<'a> {
    name: u32,
    kind: u32,
    /// The type that it refers to, or its size.
    target: u32,
    /// Its members, values or parameters.
    items: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(index * 4..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut btf = Self { strings: Vec::new(), types: vec![Type::default()], kinds: Default::default() };
        btf.add(bytes).map(|()| btf)
    }

    /// Adds the types of a module, whose BTF is a continuation of the kernel's. There is room for one.
    pub fn add(&mut self, bytes: &'a [u8]) -> Result<()> {
        ensure!(bytes.starts_with(&0xeb9f_u16.to_ne_bytes()), "it does not start as BTF does");
        let section = |index| {
            let start = word(bytes, 1)? as usize + word(bytes, index)? as usize;
            bytes.get(start..start + word(bytes, index + 1)? as usize)
        };
        let (mut rest, strings) = section(2).zip(section(4)).context("it is cut short")?;
        self.strings.push(strings);
        while let (Some(name), Some(info), Some(target)) = (word(rest, 0), word(rest, 1), word(rest, 2)) {
            let (kind, count) = ((info >> 24) & 0x7f, (info & 0xff_ffff) as usize);
            let length = match kind {
                POINTER | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                ARRAY => 12,
                ENUM | 13 => count * 8,
                STRUCT | UNION | 15 | 19 => count * 12,
                _ => bail!("it has types of a kind ({kind}) that is newer than this kptrace"),
            };
            let items;
            (items, rest) = rest[12..].split_at_checked(length).context("it is cut short")?;
            self.kinds[kind as usize].push(self.types.len() as u32);
            self.types.push(Type { name, kind, target, items });
        }
        Ok(())
    }

    /// The byte offset of a path such as `net_device.nd_net.net`. An array stands for its first item.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let (root, fields) = path.split_once('.')?;
        // A few names are given to more than one structure.
        self.named(STRUCT, root).find_map(|root| {
            let found = fields.split('.').try_fold((0, root), |(offset, within), field| {
                let (more, member) = self.member(within, field, 0)?;
                Some((offset + more, member))
            });
            found.map(|(offset, _)| offset)
        })
    }

    pub fn enum_names(&self, name: &str) -> HashMap<u32, SmolStr> {
        let values = self.named(ENUM, name).flat_map(|found| found.items.chunks_exact(8));
        values
            .filter_map(|value| {
                let name = model::text::from_c(self.string(word(value, 0)?)?);
                Some((word(value, 1)?, name.into()))
            })
            .collect()
    }

    pub fn size(&self, structure: &str) -> Option<u32> {
        self.named(STRUCT, structure).next().map(|found| found.target)
    }

    pub fn function(&self, name: &str) -> Option<u32> {
        self.ids(FUNCTION, name).next()
    }

    pub fn structure(&self, name: &str) -> Option<u32> {
        self.ids(STRUCT, name).next()
    }

    pub fn tracepoint_type(&self, tracepoint: &str) -> Option<u32> {
        let name = format!("btf_trace_{tracepoint}");
        self.ids(TYPEDEF, &name).next()
    }

    pub fn tracepoint_arguments(&self, tracepoint: &str) -> Option<usize> {
        let pointer = self.resolve(self.tracepoint_type(tracepoint)?)?;
        // The first parameter is the tracepoint's own.
        (self.resolve(pointer.target)?.items.len() / 8).checked_sub(1)
    }

    fn named(&self, kind: u32, name: &str) -> impl Iterator<Item = Type<'a>> {
        self.ids(kind, name).map(|id| self.types[id as usize])
    }

    fn ids(&self, kind: u32, name: &str) -> impl Iterator<Item = u32> {
        self.kinds[kind as usize].iter().copied().filter(move |id| self.is(self.types[*id as usize].name, name))
    }

    /// From that offset to the end of the strings.
    fn string(&self, offset: u32) -> Option<&'a [u8]> {
        match (self.strings.as_slice(), offset as usize) {
            ([own, module], offset) if offset >= own.len() => module.get(offset - own.len()..),
            (strings, offset) => strings[0].get(offset..),
        }
    }

    fn is(&self, string: u32, name: &str) -> bool {
        let rest = self.string(string).and_then(|at| at.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    fn resolve(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..32 {
            let found = *self.types.get(id as usize)?;
            id = match found.kind {
                ARRAY => word(found.items, 0)?,
                kind if kind == TYPEDEF || QUALIFIERS.contains(&kind) => found.target,
                _ => return Some(found),
            };
        }
        None
    }

    fn member(&self, within: Type<'a>, name: &str, depth: u8) -> Option<(u32, Type<'a>)> {
        if !matches!(within.kind, STRUCT | UNION) || depth > 8 {
            return None;
        }
        within.items.chunks_exact(12).find_map(|member| {
            let (label, inner) = (word(member, 0)?, self.resolve(word(member, 1)?)?);
            // The top byte is a bit field's width.
            let offset = (word(member, 2)? & 0xff_ffff) / 8;
            if label == 0 {
                self.member(inner, name, depth + 1).map(|(more, found)| (offset + more, found))
            } else {
                self.is(label, name).then_some((offset, inner))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn finds_offsets_that_the_kernels_abi_fixes() {
        let bytes = std::fs::read(crate::probes::kernel::BTF_PATH).unwrap();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(btf.offset("tcphdr.ack_seq"), Some(8));
        assert_eq!(btf.offset("iphdr.daddr"), Some(16));
        assert_eq!(btf.offset("ipv6hdr.daddr.in6_u.u6_addr8"), Some(24));
        assert_eq!(btf.offset("iphdr.no_such_field"), None);
        assert_eq!(btf.tracepoint_arguments("net_dev_queue"), Some(1));
        assert_eq!(btf.enum_names("bpf_cmd")[&5], "BPF_PROG_LOAD");
    }

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn damaged_types_give_an_error_or_no_offset(types in prop::collection::vec(0u8..6, 0..96)) {
            let header = [0x0001_eb9f, 24, 0, types.len() as u32, types.len() as u32, 3];
            let bytes = [bytemuck::cast_slice(&header), &types[..], b"\0a\0"].concat();
            if let Ok(btf) = Btf::parse(&bytes) {
                prop_assert_eq!(btf.offset("a.b"), None);
            }
        }
    }
}
