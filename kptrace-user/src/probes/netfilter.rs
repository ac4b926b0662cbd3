//! Loads and links the netfilter programs, a type that aya does not know.

use std::{
    collections::HashSet,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, bail};
use aya::{Ebpf, maps::Map};
use aya_obj::Object;

use super::{OBJECT, syscall};
use crate::net::{Family, Hook};

/// How many kptraces can bracket one hook.
const MAX_NEIGHBOURS: i32 = 64;

/// A program before and after the chains of every hook. Dropping this unlinks them.
pub struct Brackets {
    _links: Vec<OwnedFd>,
    /// Before 6.6.59 and 6.12 a link does not hold its namespace, so this must be dropped last.
    _namespace: File,
}

/// Both are verified before either is linked: unlinking a hook is not free of side effects.
pub struct Programs {
    enter: OwnedFd,
    pass: OwnedFd,
}

impl Programs {
    pub fn load(object: &Object) -> Result<Self> {
        Ok(Self { enter: load(object, "kpt_hook_enter")?, pass: load(object, "kpt_hook_pass")? })
    }

    pub fn link(self) -> Result<Brackets> {
        let Self { enter, pass } = self;
        let namespace = File::open(crate::node::namespaces::OWN).context("cannot open this network namespace")?;
        let mut links = Vec::new();
        for family in Family::BOTH {
            for hook in Hook::ALL {
                // The very first and last priorities are the kernel's own.
                links.push(link(pass.as_fd(), family, hook, |step| i32::MAX - step)?);
                links.push(link(enter.as_fd(), family, hook, |step| i32::MIN + step)?);
            }
        }
        Ok(Brackets { _links: links, _namespace: namespace })
    }
}

/// The object parsed again, and tied to the maps that aya made from it.
pub fn relocated(ebpf: &Ebpf) -> Result<Object> {
    let mut object = Object::parse(OBJECT)?;
    let definitions = std::mem::take(&mut object.maps);
    let mut maps = Vec::new();
    for (name, definition) in &definitions {
        let data = match ebpf.map(name) {
            Some(
                Map::Array(data)
                | Map::PerCpuArray(data)
                | Map::HashMap(data)
                | Map::LruHashMap(data)
                | Map::LpmTrie(data)
                | Map::RingBuf(data),
            ) => data,
            _ => bail!("the map {name} is missing"),
        };
        maps.push((name.as_str(), data.fd().as_fd().as_raw_fd(), definition));
    }
    let sections: HashSet<usize> = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(maps.into_iter(), &sections)?;
    object.relocate_calls(&sections)?;
    Ok(object)
}

fn load(object: &Object, name: &str) -> Result<OwnedFd> {
    let program = object.programs.get(name).with_context(|| format!("the program {name} is missing"))?;
    let instructions = &object.functions[&program.function_key()].instructions;
    syscall::load_netfilter_program(name, instructions, &mut [])
        .or_else(|_| {
            let mut log = vec![0; 1 << 16];
            let again = syscall::load_netfilter_program(name, instructions, &mut log);
            log::info!("the verifier's log for {name}:\n{}", crate::text::from_c(&log));
            again
        })
        .context("the kernel refused a netfilter program")
}

/// A priority that another program has gives EBUSY, so each kptrace steps to a free one.
fn link(program: BorrowedFd, family: Family, hook: Hook, priority: impl Fn(i32) -> i32) -> Result<OwnedFd> {
    for step in 1..=MAX_NEIGHBOURS {
        match syscall::link_netfilter_program(program, family, hook, priority(step)) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            result => return result.with_context(|| format!("cannot link to the {family} {hook} hook")),
        }
    }
    bail!("{MAX_NEIGHBOURS} programs are linked to the {hook} hook already")
}
