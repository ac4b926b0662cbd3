//! A child cgroup in each hierarchy, which a node's cgroup namespace then shows as the root.

use std::{
    fs,
    path::{Path, PathBuf},
    process,
};

use anyhow::{Context, Result};

use crate::wait;

const ROOT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "kptrace-lab-";

/// It is removed when dropped, by when its processes must have been told to end.
pub struct Cgroup(Vec<Hierarchy>);

struct Hierarchy {
    /// Empty for cgroup v2.
    controllers: String,
    mount: PathBuf,
    child: PathBuf,
}

impl Cgroup {
    pub fn create(name: &str) -> Result<Self> {
        let (own, mounts) = (fs::read_to_string("/proc/self/cgroup")?, fs::read_to_string("/proc/self/mounts")?);
        let mut cgroup = Self(Vec::new());
        for line in own.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            let Some(mount) = mounts.lines().find_map(|line| mount_of(line, controllers)) else { continue };
            // In cgroup v2 one that has processes cannot hand its controllers to a child, but for the root.
            let parent =
                if mount == Path::new(ROOT) { mount.clone() } else { mount.join(path.trim_start_matches('/')) };
            remove_abandoned(&parent);
            let child = parent.join(format!("{PREFIX}{}-{name}", process::id()));
            fs::create_dir(&child).with_context(|| format!("cannot make {}", child.display()))?;
            cgroup.0.push(Hierarchy { controllers: controllers.into(), mount, child: child.clone() });
            for file in ["cpuset.cpus", "cpuset.mems"].iter().filter(|_| controllers.contains("cpuset")) {
                fs::write(child.join(file), fs::read(parent.join(file))?)?;
            }
        }
        Ok(cgroup)
    }

    pub fn adopt(&self, pid: u32) -> Result<()> {
        Ok(self.0.iter().try_for_each(|it| fs::write(it.child.join("cgroup.procs"), pid.to_string()))?)
    }

    /// For a shell in the new cgroup namespace. Mounted from there, nothing changes for the machine.
    pub fn mount_script(&self) -> String {
        let mount = |Hierarchy { controllers, mount, .. }: &Hierarchy| match (controllers.as_str(), mount.display()) {
            ("", _) if mount == Path::new(ROOT) => format!(
                "mount -t cgroup2 cgroup2 {ROOT}; mkdir {ROOT}/node; echo $$ > {ROOT}/node/cgroup.procs
                 read names < {ROOT}/cgroup.controllers
                 for name in $names; do echo +$name > {ROOT}/cgroup.subtree_control; done\n"
            ),
            ("", path) => format!("mkdir {path}; mount -t cgroup2 cgroup2 {path}\n"),
            (named, path) if named.starts_with("name=") => {
                format!("mkdir {path}; mount -t cgroup -o none,{named} cgroup {path}\n")
            }
            (controllers, path) => format!("mkdir {path}; mount -t cgroup -o {controllers} cgroup {path}\n"),
        };
        format!("mount -t tmpfs tmpfs {ROOT}\n{}", self.0.iter().map(mount).collect::<String>())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let removed =
            wait::until("a node's cgroups to empty", || Ok(self.0.iter().all(|it| remove(&it.child)).then_some(())));
        removed.unwrap_or_else(|error| eprintln!("lab: {error:#}"));
    }
}

fn mount_of(line: &str, controllers: &str) -> Option<PathBuf> {
    let [_, path, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let has = |controller| options.split(',').any(|option| option == controller);
    let is_it =
        if controllers.is_empty() { kind == "cgroup2" } else { kind == "cgroup" && controllers.split(',').all(has) };
    (is_it && path.starts_with(ROOT)).then(|| path.into())
}

/// A lab that was killed leaves empty cgroups, which are the one thing that does not end with it.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split('-').next());
        if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            remove(&entry.path());
        }
    }
}

/// Returns whether it is gone. The kernel refuses to remove one that has a process.
fn remove(cgroup: &Path) -> bool {
    let children = fs::read_dir(cgroup).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    children.for_each(|child| _ = remove(&child.path()));
    fs::remove_dir(cgroup).is_ok() || !cgroup.exists()
}
