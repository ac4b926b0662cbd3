//! Has the kernel verify the programs, against the maps that aya made.
//!
//! aya has no netfilter program type. For a tracepoint it needs a second parse of all the kernel's
//! BTF and verifies one program at a time, which together would take most of the time for starting.

use std::{
    collections::HashSet,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    thread,
};

use anyhow::{Result, bail};
use aya::{Ebpf, maps::Map};
use aya_obj::Object;

use super::{
    OBJECT,
    syscall::{self, ProgramKind},
};

/// Gives a result for each of `programs`, in their order.
pub fn load_all(ebpf: &Ebpf, programs: &[(&str, ProgramKind)]) -> Result<Vec<io::Result<OwnedFd>>> {
    let object = &relocated(ebpf)?;
    Ok(thread::scope(|scope| {
        let loaders: Vec<_> =
            programs.iter().map(|&(name, kind)| scope.spawn(move || load(object, name, kind))).collect();
        loaders
            .into_iter()
            .map(|loader| loader.join().unwrap_or_else(|_| Err(io::Error::other("the loader crashed"))))
            .collect()
    }))
}

/// The object parsed again, and tied to the maps that aya made from it.
fn relocated(ebpf: &Ebpf) -> Result<Object> {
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

fn load(object: &Object, name: &str, kind: ProgramKind) -> io::Result<OwnedFd> {
    let program = object.programs.get(name).ok_or(io::ErrorKind::NotFound)?;
    let instructions = &object.functions[&program.function_key()].instructions;
    syscall::load_program(name, kind, instructions, &mut []).inspect_err(|_| {
        let mut log = vec![0; 1 << 20];
        if log::log_enabled!(log::Level::Info) && syscall::load_program(name, kind, instructions, &mut log).is_err() {
            log::info!("the verifier's log for {name}:\n{}", crate::text::from_c(&log));
        }
    })
}
