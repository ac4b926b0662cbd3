//! The unit under real systemd, whose sandbox could hide what a diagnosis reads.
//!
//! systemd mounts and changes much as it starts, so this runs only in a virtual machine.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    client::Sees,
    host::{self, FILES},
    network::plan::Node,
    scenario::pattern,
    wait,
    watch::{self, READY},
};
use serde_json::json;

use crate::{
    kernels::silent_master,
    stream::{self, METRICS},
    support::*,
};

tests![the_unit_explains_the_silent_master];

/// systemd as the first process of a PID namespace, with only the journal, the unit, and a reader.
const BOOT: &str = r#"
    mkdir ~/units ~/generators; cd ~/units
    cp /lib/systemd/system/systemd-journald.service /lib/systemd/system/systemd-journald*.socket ~/kptrace.service .
    printf '[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n' | tee sysinit.target > basic.target
    printf '[Unit]\nWants=kptrace.service\nAfter=kptrace.service\n[Service]\nStandardOutput=append:%s\nExecStart=%s\n' \
        ~/journal 'journalctl --follow --lines=all --output=cat' > reader.service
    for directory in /usr/local/bin /etc/default /var/lib /var/log; do mount -t tmpfs none $directory; done
    touch /usr/local/bin/kptrace; mount --bind "$0" /usr/local/bin/kptrace
    echo "KPTRACE_OPTIONS=$1" > /etc/default/kptrace
    mount -t cgroup2 none /sys/fs/cgroup
    exec env container=lab SYSTEMD_UNIT_PATH=$HOME/units SYSTEMD_GENERATOR_PATH=$HOME/generators \
        /lib/systemd/systemd --unit=reader.service"#;

fn the_unit_explains_the_silent_master() -> Result<()> {
    let lab = silent_master()?;
    let node = lab.master1();
    fs::write(node.file("kptrace.service"), stream::UNIT)?;
    let options = format!("--no-hooks --output ecs --metrics {METRICS} --kubeconfig {FILES}/kubeconfig");
    let mut unshare = host::command("unshare")?;
    unshare.args(["--pid", "--kill-child", "--mount-proc", "sh", "-ec", BOOT]).arg(watch::binary()?).arg(options);
    let mut systemd = node.spawn(&mut unshare)?;
    let journal = || fs::read_to_string(node.file("journal")).unwrap_or_default();
    let mut logged = |start: &str| {
        let found = wait::until(&format!("`{start}` in the journal"), || {
            systemd.ensure_running()?;
            Ok(journal().split_inclusive('\n').find(|it| it.starts_with(start) && it.ends_with('\n')).map(String::from))
        });
        found.with_context(|| format!("--- the journal\n{}", journal()))
    };
    logged(READY)?;

    // Each SYN that is sent again would keep the attempt open.
    drop(lab.connect(Node::Master1.node_port(), &Sees::Timeout)?);
    let event = &stream::events(&logged("{")?)?[0];
    let expected = json!({
        "event": {"code": "firewall-drop"},
        "kptrace": {"pod": {"name": "dashboard"}, "rule": {"chain": "FORWARD", "policy": true}},
    });
    pattern::require(&expected, event)?;
    ensure!(stream::metric(node, "kptrace_attempts_total")? == 1, "the attempt is not counted");
    ensure!(!journal().contains("kptrace: warning"), "kptrace misses something:\n{}", journal());
    Ok(())
}
