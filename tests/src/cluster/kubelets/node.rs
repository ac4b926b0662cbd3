//! containerd and a kubelet on one host, walled in so that they cannot change the machine.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result};
use rustix::thread::CapabilitySet;
use serde_json::json;

use super::{IMAGE, cgroup::Cgroup};
use crate::{
    cache,
    host::{self, FILES, Host, Process},
    network::plan::Node,
    wait,
};

/// A kubelet insists on these machine-wide settings, so it is shown copies that have them.
pub const WANTED_SYSCTLS: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

pub struct Kubelet {
    host: Host,
    supervisor: Process,
}

impl Kubelet {
    /// Returns at once. It imports the host's files that end in `.image`.
    pub fn start(host: &Host, node: Node, cgroup: &Cgroup) -> Result<Self> {
        let runtime = cache::container_runtime()?;
        fs::write(host.file("containerd.toml"), containerd_config(&runtime))?;
        fs::write(host.file("kubelet.json"), kubelet_config().to_string())?;
        fs::create_dir(host.file("cni"))?;
        fs::write(host.file("cni/10-lab.conflist"), cni_config(node).to_string())?;
        fs::write(host.file("node.sh"), script(node, cgroup, &runtime))?;
        if !rustix::thread::capabilities(None)?.permitted.contains(CapabilitySet::SYS_RESOURCE) {
            fs::write(host.file("bin/runc"), runc_without_sys_resource(&runtime))?;
            fs::set_permissions(host.file("bin/runc"), fs::Permissions::from_mode(0o755))?;
        }
        // The namespace's root is the cgroup that its maker is in, so the shell waits to be moved.
        let waiting = "until [ -e ~/adopted ]; do sleep 0.02; done; exec unshare --cgroup --ipc sh -e ~/node.sh";
        let supervisor = host.spawn(host::command("sh")?.args(["-c", waiting]))?;
        cgroup.adopt(supervisor.pid())?;
        fs::write(host.file("adopted"), "")?;
        Ok(Self { host: host.clone(), supervisor })
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        self.supervisor.ensure_running().with_context(|| self.log())
    }

    /// Its pods go on running, as when a node's kubelet crashes.
    pub fn kill(&mut self) -> Result<()> {
        self.supervisor.signal(rustix::process::Signal::KILL)?;
        wait::until("the kubelet to end", || Ok(self.supervisor.ensure_running().is_err().then_some(())))
    }

    /// The ends of the logs, for an error message.
    pub fn log(&self) -> String {
        let tails = self.host.sh("tail -n 25 ~/containerd.log ~/kubelet.log | cut -c -400; true");
        format!("--- {}\n{}{}", self.host.name(), self.supervisor.stderr_text(), tails.unwrap_or_default())
    }
}

fn script(node: Node, cgroup: &Cgroup, runtime: &Path) -> String {
    let copy = |(path, value): (&str, u32)| {
        let copy = format!("~/sysctl-{}", path.replace('/', "-"));
        format!("echo {value} > {copy}; mount --bind -o ro {copy} /proc/sys/{path}\n")
    };
    let (copies, cgroups) = (WANTED_SYSCTLS.map(copy).concat(), cgroup.mount_script());
    let (runtime, ip) = (runtime.display(), node.addresses().v4);
    format!(
        r#"{cgroups}
        mount -t tmpfs tmpfs /var/lib
        mount -t tmpfs tmpfs /var/log
        mkdir ~/net ~/tmp
        mount --bind /proc/sys/net ~/net
        mount --bind -o ro /proc/sys /proc/sys
        mount --bind ~/net /proc/sys/net
        {copies}
        mount -o remount,bind,ro /
        mount --make-rshared /
        export PATH="$PATH:{runtime}/usr/bin:{runtime}/usr/sbin" TMPDIR=~/tmp
        containerd --config ~/containerd.toml > ~/containerd.log 2>&1 &
        until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.05; done
        for image in ~/*.image; do ctr --namespace k8s.io images import $image >> ~/containerd.log; rm $image; done
        ctr --namespace k8s.io images tag docker.io/library/busybox:1.37 docker.io/library/debian:stable-slim
        exec kubelet --config ~/kubelet.json --kubeconfig ~/kubeconfig --node-ip {ip} > ~/kubelet.log 2>&1"#
    )
}

/// runc refuses to start a container with a capability that the machine itself lacks.
fn runc_without_sys_resource(runtime: &Path) -> String {
    format!(
        r#"#!/bin/sh
        for word; do
            [ "$last" != --bundle ] || sed -i 's/,"CAP_SYS_RESOURCE"//g' "$word/config.json"
            [ "$last" != --process ] || sed -i 's/,"CAP_SYS_RESOURCE"//g' "$word"
            last=$word
        done
        exec '{}/usr/sbin/runc' "$@""#,
        runtime.display()
    )
}

/// kptrace's image waits and does nothing, so it serves as the pause container too.
fn containerd_config(runtime: &Path) -> String {
    format!(
        r#"version = 2
        disabled_plugins = [
          "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
          "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs",
        ]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{ bin_dir = "{}/usr/lib/cni", conf_dir = "{FILES}/cni" }}"#,
        runtime.display()
    )
}

/// It asks nobody who they are, since only the lab's namespaces can reach it.
fn kubelet_config() -> serde_json::Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "protectKernelDefaults": true,
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "maxOpenFiles": rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum.unwrap_or(20_000).min(20_000),
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "0%"},
        "localStorageCapacityIsolation": false,
        "nodeStatusUpdateFrequency": "1s",
        "registerWithTaints": [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}],
    })
}

fn cni_config(node: Node) -> serde_json::Value {
    let ipam = json!({"type": "host-local", "subnet": format!("{}/24", node.pod_subnet(0).v4)});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "mtu": 1450, "ipam": ipam});
    json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]})
}
