//! What must hold on every kernel, whatever it offers.

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options,
    client::{Dial, Sees},
    cluster::{Mode, proxy::Settings},
    host::{
        self, Host,
        vm::{self, Kernel},
    },
    network::plan::Node,
    runner,
    scenario::pattern,
    watch::{self, READY, Watch},
};
use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use crate::{ports::Run, support::*};

tests![the_silent_master_is_explained_without_tools];

/// The first needs a machine in which nothing has used netfilter yet.
pub fn vm_tests() -> Vec<Trial> {
    let first = [
        runner::trial("kernels::a_bare_machine_gets_no_module".into(), a_bare_machine_gets_no_module),
        runner::trial("kernels::a_node_gets_no_module_and_old_nft_still_lists".into(), watching_leaves_a_node_alone),
        runner::trial("kernels::hidden_addresses_give_no_wrong_cause".into(), hidden_addresses_give_no_wrong_cause),
        runner::trial("kernels::a_flowtable_is_pointed_out".into(), a_flowtable_is_pointed_out),
    ];
    first.into_iter().chain(tests()).collect()
}

fn a_flowtable_is_pointed_out() -> Result<()> {
    let host = lone_host()?;
    host.sh(
        "nft add table inet fast; nft 'add flowtable inet fast flows { hook ingress priority 0; devices = { lo }; }'",
    )?;
    let mut watch = watch::spawn(&host, "json", &["--no-api"])?;
    watch.wait_for_stderr("flowtable is in use").map(drop)
}

/// Lockdown lasts until the machine ends.
pub fn last_vm_test() -> [Trial; 1] {
    [runner::trial("kernels::lockdown_is_named".into(), lockdown_is_named)]
}

/// The file that tells of lockdown is mounted only for a moment, since an agent's container lacks it.
fn lockdown_is_named() -> Result<()> {
    ensure!(Kernel::running()?.is_some(), "lockdown is for the whole machine");
    let host = Host::new("master1")?;
    host.sh("mkdir ~/security; mount -t securityfs none ~/security; echo confidentiality > ~/security/lockdown; umount ~/security")?;
    let mut watch = host.spawn(watch::kptrace()?.args(["watch", "--no-api"]))?;
    let (status, said) = (watch.wait()?, watch.stderr_text());
    ensure!(status.code() == Some(1) && said.contains("kernel lockdown is in") && !said.contains("bug"), "{said}");
    Ok(())
}

pub fn silent_master() -> Result<Lab> {
    let mut lab =
        Lab::with(&Options { mode: Mode::IptablesNft, kube_proxy: [(Node::Master1, Settings::SAVED)].into() })?;
    silence_master1(&mut lab).map(|()| lab)
}

fn require_no_new_module(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = vm::loaded_modules()?;
    work()?;
    let after = vm::loaded_modules()?;
    let new: Vec<_> = after.difference(&before).collect();
    ensure!(new.is_empty(), "kptrace made the kernel load {new:?}");
    Ok(())
}

fn a_bare_machine_gets_no_module() -> Result<()> {
    let host = Host::new("master1")?;
    host.ip("link set lo up")?;
    let loaded = vm::loaded_modules()?;
    ensure!(!loaded.contains("nfnetlink") && !loaded.contains("inet_diag"), "the machine is not bare: {loaded:?}");
    require_no_new_module(|| {
        let watch = Watch::start(&host, &with_port(&["--no-api"]))?;
        Dial::to(([127, 0, 0, 1], 30465).into()).expect(&host, &Sees::Refused)?;
        watch
            .conclude(|output| pattern::require(&json!({"cause": {"code": "no-listener"}}), output.only_attempt()?))?;
        Run::as_root(&host, "ports --no-api --output json")?.require(0, json!([])).map(drop)
    })
}

fn watching_leaves_a_node_alone() -> Result<()> {
    let kernel = Kernel::running()?.context("this is not a virtual machine")?;
    let old_nft = std::env::var("KPTRACE_OLD_NFT").context("KPTRACE_OLD_NFT is not set: use `cargo xtask vm`")?;
    let nft = format!("LD_LIBRARY_PATH='{old_nft}/usr/lib/x86_64-linux-gnu' '{old_nft}/usr/sbin/nft'");
    let lab = silent_master()?;
    let node = lab.master1();
    ensure!(node.sh(&format!("{nft} --version"))?.contains("v0.9.8"), "that is not Debian 11's nft");
    node.sh(&format!("{nft} list ruleset"))?;
    require_no_new_module(|| {
        let watch = Watch::start(node, &TRACED_PORT)?;
        let listing = node.sh(&format!("{nft} list ruleset"))?;
        ensure!(listing.contains("KUBE-SERVICES"), "kube-proxy's rules are not listed:\n{listing}");
        ensure!(listing.contains("nftrace set 1") == kernel.has_rule_trace(), "on {kernel}, nft lists:\n{listing}");
        let connection = lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
        let setup = json!({"hooks": kernel.has_netfilter_programs(), "rule_trace": kernel.has_rule_trace()});
        let output = watch.conclude(|output| {
            require_setup(output, &setup)?;
            require_attempts(output, &[connection.source_port], &dropped_by_policy())
        });
        output.map(drop)
    })
}

/// Linux 5.10 has no drop reasons, so there the function's name is all that shows a firewall.
fn hidden_addresses_give_no_wrong_cause() -> Result<()> {
    let lab = silent_master()?;
    let _hidden = vm::Setting::change("kernel/kptr_restrict", 2)?;
    let expected = match Kernel::running()? {
        Some(Kernel::Linux5_10) => json!({"outcome": "dropped", "cause": {"code": "kernel-drop"}}),
        _ => dropped_by_policy(),
    };
    let watch = Watch::start(lab.master1(), &PORT)?;
    let connection = lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    watch.conclude(|output| require_attempts(output, &[connection.source_port], &expected)).map(drop)
}

fn the_silent_master_is_explained_without_tools() -> Result<()> {
    // kptrace looks in the administrator's directories whatever PATH says, so those are emptied too.
    const WITHOUT_TOOLS: &str = r#"for directory in /usr/sbin /sbin; do mount -t tmpfs none $directory; done
        PATH=/nonexistent exec "$0" watch --output json --port 30465"#;
    let lab = silent_master()?;
    let mut command = host::command("unshare")?;
    let mut process =
        lab.master1().spawn(command.args(["--mount", "sh", "-ec", WITHOUT_TOOLS]).arg(watch::binary()?))?;
    process.wait_for_stderr(READY)?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;

    let expected = json!({
        "outcome": "dropped",
        "dnat": {"ip": "10.32.2.2", "port": 8443},
        "service": {"name": "kubernetes-dashboard"},
        "cause": {"code": "firewall-drop", "hook": "FORWARD", "certainty": "observed"},
        "rule": {"table": "filter", "chain": "FORWARD", "policy": true, "text": "-P FORWARD DROP"},
    });
    let mut watch = Watch { process };
    let check = |output: &watch::Output| {
        let attempt = output.only_attempt()?;
        pattern::require(&expected, attempt)?;
        ensure!(pattern::text(&attempt["cause"]["summary"]).contains("KUBE-FORWARD"), "the missing jump is not named");
        Ok(())
    };
    watch.wait_until(check)?;
    watch.stop(Signal::TERM, check).map(drop)
}
