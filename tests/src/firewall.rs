//! Debian's own ufw and firewalld, confined to one host's network and mount namespaces.
//!
//! Neither is installed. Their unpacked files are laid over the host's `/usr` and `/etc`.

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{
    cache,
    host::{self, Host, Process},
    wait,
};

/// A bus of the host's own, on which root may do anything.
const BUS: &str = r#"<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
<auth>EXTERNAL</auth><policy context="default"><allow user="root"/><allow own="*"/><allow send_destination="*"/>
<allow receive_sender="*"/></policy></busconfig>"#;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Firewall {
    Ufw,
    Firewalld,
    FirewalldIptables,
}

impl Firewall {
    /// With its default settings. It runs for as long as the processes are kept.
    pub fn start(self, host: &Host) -> Result<Vec<Process>> {
        let files = cache::firewalls()?;
        let files = files.to_str().context("the cache's path is not UTF-8")?;
        // Kernel modules are the whole machine's, so modprobe does nothing here.
        host.sh(&format!(
            "mkdir -p /run/over/usr/sbin /run/over/usr/lib /run/over/etc /run/over/work /run/dbus /run/lock
             cp -a {files}/lib/. /run/over/usr/lib; ln -s /bin/true /run/over/usr/sbin/modprobe
             cp -P ~/bin/ip*tables* /run/over/usr/sbin
             mount -t overlay none -o lowerdir=/run/over/usr:{files}/usr:/usr /usr
             mount -t overlay none -o lowerdir={files}/etc:/etc,upperdir=/run/over/etc,workdir=/run/over/work /etc
             mount -t tmpfs none /var/log"
        ))?;
        match self {
            Self::Ufw => host
                .sh("cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw; ufw --force enable")
                .map(|_| Vec::new()),
            Self::Firewalld => firewalld(host, "nftables"),
            Self::FirewalldIptables => firewalld(host, "iptables"),
        }
    }
}

fn firewalld(host: &Host, backend: &str) -> Result<Vec<Process>> {
    std::fs::write(host.file("bus.conf"), BUS)?;
    host.sh(&format!("sed -i 's/^FirewallBackend=.*/FirewallBackend={backend}/' /etc/firewalld/firewalld.conf"))?;
    let configuration = format!("--config-file={}/bus.conf", host::FILES);
    let bus = host.spawn(host::command("dbus-daemon")?.args([&configuration, "--nofork", "--nopidfile"]))?;
    wait::until("the host's bus listens", || Ok(host.sh("test -S /run/dbus/system_bus_socket").ok()))?;
    let firewalld = host.spawn(host::command("firewalld")?.args(["--nofork", "--nopid"]))?;
    wait::until("firewalld runs", || Ok(host.sh("firewall-cmd --state").ok())).with_context(|| firewalld.log())?;
    Ok(vec![firewalld, bus])
}
