//! Makes the object's maps, and ties its programs to them.
//!
//! aya's own loader would first parse all of the kernel's BTF, which these programs have no use for.

use std::{
    collections::{HashMap, HashSet},
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData};
use aya_obj::{EbpfSectionKind, Object};

use super::syscall;

pub struct Maps(HashMap<String, MapData>);

impl Maps {
    /// `globals` replace the values of the object's constants.
    pub fn create(object: &mut Object, globals: &[(&str, &[u8])]) -> Result<Self> {
        object.patch_map_data(globals.iter().map(|&(name, value)| (name, (value, true))).collect())?;
        let definitions = std::mem::take(&mut object.maps);
        let mut maps = HashMap::new();
        for (name, definition) in &definitions {
            let map = MapData::create(definition.clone(), name, None)?;
            if !definition.data().is_empty() {
                // SAFETY: A section's map is an array whose one value has the size of its data.
                unsafe { syscall::set_only_value(map.fd().as_fd(), definition.data()) }?;
            }
            if definition.section_kind() == EbpfSectionKind::Rodata {
                syscall::freeze(map.fd().as_fd())?;
            }
            maps.insert(name.clone(), map);
        }
        let sections: HashSet<usize> = object.functions.keys().map(|(section, _)| *section).collect();
        let descriptor = |name: &String| maps[name].fd().as_fd().as_raw_fd();
        object
            .relocate_maps(definitions.iter().map(|(name, map)| (name.as_str(), descriptor(name), map)), &sections)?;
        object.relocate_calls(&sections)?;
        Ok(Self(maps))
    }

    pub fn take(&mut self, name: &str) -> Result<Map> {
        Ok(Map::from_map_data(self.0.remove(name).with_context(|| format!("the map {name} is missing"))?)?)
    }
}
