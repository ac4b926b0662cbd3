//! The machine's side: its way to the host's API server, and its modules.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    thread,
};

use anyhow::{Context, Result, ensure};

use super::Kernel;
use crate::{
    cluster::ControlPlane,
    host::{self, FILES, Host},
    network::plan::CONTROL_PLANE,
};

/// In QEMU's own network, the machine's address and that of its host's loopback.
const OWN_ADDRESS: &str = "10.0.2.15/24";
const HOST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// Makes the host's control plane the one that labs take.
pub fn borrow_control_plane() -> Result<()> {
    run(&format!("modprobe virtio_net; ip address add {OWN_ADDRESS} dev eth0; ip link set eth0 up"))?;
    let stand_in = Host::new("control-plane")?;
    stand_in.ip(&format!("link set lo up\naddress add {}/32 dev lo", CONTROL_PLANE.v4))?;
    fs::copy(format!("{FILES}/apiserver.crt"), stand_in.file("apiserver.crt"))?;
    for port in ControlPlane::PORTS {
        let listener = stand_in.in_network(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?))?;
        thread::spawn(move || {
            // A client whose connection cannot be relayed sees it close.
            listener.incoming().flatten().for_each(|client| _ = relay(client, port));
        });
    }
    ControlPlane::adopt(stand_in);
    Ok(())
}

fn relay(client: TcpStream, port: u16) -> io::Result<()> {
    let server = TcpStream::connect((HOST, port))?;
    for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        to.set_nodelay(true)?;
        thread::spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Write)
        });
    }
    Ok(())
}

/// Loads what a node's set-up would, if this is a virtual machine. The kernel loads the rest on demand.
pub fn load_node_modules() -> Result<()> {
    if Kernel::running()?.is_some() && !loaded_modules()?.contains("br_netfilter") {
        run("modprobe br_netfilter")?;
    }
    Ok(())
}

pub fn loaded_modules() -> Result<BTreeSet<String>> {
    let list = fs::read_to_string("/proc/modules").context("cannot list the kernel's modules")?;
    Ok(list.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect())
}

/// A sysctl of the whole machine's, which gets its old value back when this is dropped.
pub struct Setting {
    path: String,
    old: String,
}

impl Setting {
    pub fn change(name: &str, value: u32) -> Result<Self> {
        let path = format!("/proc/sys/{name}");
        let old = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        run(&format!("echo {value} > {path}")).map(|()| Self { path, old })
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        if let Err(error) = fs::write(&self.path, &self.old) {
            eprintln!("lab: cannot restore {}: {error}", self.path);
        }
    }
}

/// Runs a script in the machine's own namespaces.
fn run(script: &str) -> Result<()> {
    ensure!(Kernel::running()?.is_some(), "`{script}` changes the whole machine, so it is for a virtual one");
    let output = host::command("sh")?.args(["-ec", script]).output()?;
    ensure!(output.status.success(), "`{script}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
