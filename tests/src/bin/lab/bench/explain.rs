//! `kptrace explain` on the saved rules of a very large cluster.

use std::{
    fmt::Write as _,
    io::Write as _,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::watch;

use super::tools::{RUNS, milliseconds};

const RULES: usize = 200_000;
const ENDPOINTS: usize = 5;
/// A ClusterIP, a NodePort, two external rules and one for masquerading, then three for each endpoint.
const SERVICES: usize = RULES / (5 + 3 * ENDPOINTS);
const FIRST_PORT: usize = 20_000;

pub fn run() -> Result<()> {
    let dump = dump()?;
    let mut times = (0..RUNS).map(|_| explain(&dump)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let rules = dump.lines().filter(|line| line.starts_with("-A ")).count();
    println!("| Rules | Size | Median of {RUNS} runs | Range | Peak memory |\n|---|---|---|---|---|");
    println!(
        "| {rules} | {} MiB | {:.0} ms | {:.0} to {:.0} | {} MiB |",
        dump.len() >> 20,
        times[RUNS / 2],
        times[0],
        times[RUNS - 1],
        peak_kibibytes()? >> 10
    );
    Ok(())
}

/// Asks about the last Service, whose rules come after all the others.
fn explain(dump: &str) -> Result<f64> {
    let (started, port) = (Instant::now(), (FIRST_PORT + SERVICES - 1).to_string());
    let mut command = Command::new(watch::binary()?);
    command.args(["explain", "--output", "json", "--rules", "-", "--port", &port]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("no stdin")?.write_all(dump.as_bytes())?;
    let output = child.wait_with_output()?;
    let elapsed = started.elapsed();
    let drops = String::from_utf8(output.stdout)?.matches(r#""code":"firewall-drop""#).count();
    ensure!(output.status.success() && drops == ENDPOINTS, "expected {ENDPOINTS} dropped branches, found {drops}");
    Ok(milliseconds(elapsed))
}

/// Of the largest child that has ended.
fn peak_kibibytes() -> Result<i64> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a whole `rusage`, for which zeros are valid too.
    let (status, usage) = unsafe { (libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()), usage.assume_init()) };
    ensure!(status == 0, "getrusage failed");
    Ok(usage.ru_maxrss)
}

/// The silent master, with rules in the shape of kube-proxy's.
fn dump() -> Result<String> {
    let (mut chains, mut rules) = (String::new(), String::new());
    for service in 0..SERVICES {
        let (id, port) = (format!("{service:016}"), FIRST_PORT + service);
        let (host, comment) = (
            format!("{}.{}", service / 256, service % 256),
            format!("-m comment --comment \"team/service-{service}:http\""),
        );
        writeln!(chains, ":KUBE-EXT-{id} - [0:0]\n:KUBE-SVC-{id} - [0:0]")?;
        writeln!(rules, "-A KUBE-SERVICES -d 10.96.{host}/32 -p tcp {comment} -m tcp --dport 80 -j KUBE-SVC-{id}")?;
        writeln!(rules, "-A KUBE-NODEPORTS -p tcp {comment} -m tcp --dport {port} -j KUBE-EXT-{id}")?;
        writeln!(rules, "-A KUBE-EXT-{id} {comment} -j KUBE-MARK-MASQ\n-A KUBE-EXT-{id} -j KUBE-SVC-{id}")?;
        writeln!(
            rules,
            "-A KUBE-SVC-{id} ! -s 10.32.0.0/12 -d 10.96.{host}/32 -p tcp {comment} -m tcp --dport 80 -j KUBE-MARK-MASQ"
        )?;
        for endpoint in 0..ENDPOINTS {
            let (chain, ip) = (format!("KUBE-SEP-{endpoint}{service:015}"), format!("10.{}.{host}", 32 + endpoint));
            let chance = 1.0 / (ENDPOINTS - endpoint) as f64;
            writeln!(chains, ":{chain} - [0:0]")?;
            writeln!(
                rules,
                "-A KUBE-SVC-{id} {comment} -m statistic --mode random --probability {chance:.11} -j {chain}"
            )?;
            writeln!(rules, "-A {chain} -s {ip}/32 {comment} -j KUBE-MARK-MASQ")?;
            writeln!(rules, "-A {chain} -p tcp {comment} -m tcp -j DNAT --to-destination {ip}:8080")?;
        }
    }
    Ok(format!(
        "*filter\n:INPUT ACCEPT [0:0]\n:FORWARD DROP [0:0]\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n\
         *nat\n:PREROUTING ACCEPT [0:0]\n:POSTROUTING ACCEPT [0:0]\n{chains}\
         -A PREROUTING -j KUBE-SERVICES\n-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000\n{rules}\
         -A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS\nCOMMIT\n"
    ))
}
