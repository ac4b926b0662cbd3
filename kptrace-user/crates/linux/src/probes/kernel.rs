//! What the running kernel offers, found out before anything is attached.

use std::{borrow::Cow, collections::HashMap, fs, io, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use bytemuck::Zeroable;
use kptrace_ebpf::layout::{ABSENT, CONTEXT_SKB, CONTEXT_STATE, ConnectLayout, Layout};
use rustix::thread::CapabilitySet;
use smol_str::SmolStr;

use super::{TRACEPOINTS, btf::Btf, connect};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub struct Kernel {
    pub release: String,
    pub layout: Layout,
    /// Their numbers differ from kernel to kernel.
    pub drop_reasons: HashMap<u32, SmolStr>,
    pub has_netfilter_programs: bool,
    /// Whether the nft trace leaves alone a packet that a rule has stolen, and may have freed.
    pub is_rule_trace_safe: bool,
    /// The BTF type of each of [`TRACEPOINTS`].
    pub tracepoint_types: [u32; 3],
    /// The same for the probes of `connect()`, or 0 for one that this kernel cannot have.
    pub connect_types: [u32; 3],
    pub cast: Option<Cast>,
}

/// The BTF ids with which a program reads a packet in place.
#[derive(Clone, Copy)]
pub struct Cast {
    pub function: u32,
    pub words_type: u32,
}

impl Kernel {
    pub fn inspect() -> Result<Self> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        Self::from_btf(release, Path::new(BTF_PATH))
    }

    fn from_btf(release: String, path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound if is_older_than(&release, (5, 10)) => too_old(&release),
            io::ErrorKind::NotFound => anyhow!(
                "this kernel has no BTF ({} is missing). Boot a kernel built with \
                 CONFIG_DEBUG_INFO_BTF=y, as those of Debian 11, Ubuntu 22.04 and RHEL 9 are; in a \
                 container, mount the node's /sys",
                path.display()
            ),
            _ => anyhow!("cannot read {}: {error}", path.display()),
        })?;
        let of_module = |name: &str| fs::read(path.with_file_name(name)).ok();
        let (conntrack, nftables) = (of_module("nf_conntrack"), of_module("nf_tables"));
        let btf = Btf::parse(&bytes).with_context(|| format!("cannot use {}", path.display()))?;
        // Enterprise kernels backport, so the features decide and the version only explains.
        let tracepoint_types = TRACEPOINTS.map(|(_, name)| btf.tracepoint_type(name).unwrap_or(0));
        if btf.function("bpf_ringbuf_reserve").is_none() || tracepoint_types.contains(&0) {
            return Err(too_old(&release));
        }
        let mut drop_reasons = btf.enum_names("skb_drop_reason");
        for name in drop_reasons.values_mut() {
            *name = name.trim_start_matches("SKB_DROP_REASON_").into();
        }
        let connect = connect::layout(&btf);
        let connect_types = connect::TRACEPOINTS.map(|(_, name)| connect.and(btf.tracepoint_type(name)).unwrap_or(0));
        let layout = layout(&btf, &defining("nf_conn", &btf, &conntrack), connect.unwrap_or_else(Zeroable::zeroed))?;
        // The fix, in 5.19 and in backports, gave the trace its own copy of the packet's id.
        let tracing = defining("nft_traceinfo", &btf, &nftables);
        let is_rule_trace_safe = tracing.offset("nft_traceinfo.skbid").is_some() || !is_older_than(&release, (5, 19));
        Ok(Self {
            release,
            drop_reasons,
            is_rule_trace_safe,
            tracepoint_types,
            connect_types,
            cast: cast(&btf),
            has_netfilter_programs: ["bpf_nf_ctx.state", "bpf_nf_ctx.skb"].map(|path| btf.offset(path))
                == [Some(CONTEXT_STATE), Some(CONTEXT_SKB)],
            layout,
        })
    }
}

/// The kernel's BTF, with that of a module if only the module can describe `structure`.
fn defining<'a, 'b>(structure: &str, btf: &'b Btf<'a>, module: &'a Option<Vec<u8>>) -> Cow<'b, Btf<'a>> {
    let extended = module.as_ref().filter(|_| btf.size(structure).is_none()).and_then(|bytes| {
        let mut extended = btf.clone();
        extended.add(bytes).ok().map(|()| extended)
    });
    extended.map_or(Cow::Borrowed(btf), Cow::Owned)
}

fn cast(btf: &Btf) -> Option<Cast> {
    // The members of `__sk_buff` are part of the kernel's ABI, so they are the same everywhere.
    Some(Cast { function: btf.function("bpf_rdonly_cast")?, words_type: btf.structure("__sk_buff")? })
}

pub fn has_built_in_function(name: &str) -> bool {
    fs::read(BTF_PATH).is_ok_and(|bytes| Btf::parse(&bytes).is_ok_and(|btf| btf.function(name).is_some()))
}

pub fn charges_locked_memory() -> bool {
    is_older_than(&rustix::system::uname().release().to_string_lossy(), (5, 11))
}

fn is_older_than(release: &str, version: (u32, u32)) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < version
}

fn too_old(release: &str) -> anyhow::Error {
    anyhow!(
        "Linux {release} is too old: kptrace needs BPF ring buffers and BTF tracepoints, which 5.10 \
         and later have. Upgrade the node's kernel"
    )
}

/// Fails unless this process may load tracing programs and talk to netfilter.
pub fn require_privileges() -> Result<()> {
    let held = rustix::thread::capabilities(None).context("cannot read this process's capabilities")?.effective;
    let is_admin = held.contains(CapabilitySet::SYS_ADMIN);
    let needed = [
        ("CAP_BPF", is_admin || held.contains(CapabilitySet::BPF)),
        ("CAP_PERFMON", is_admin || held.contains(CapabilitySet::PERFMON)),
        ("CAP_NET_ADMIN", held.contains(CapabilitySet::NET_ADMIN)),
    ];
    let missing: Vec<&str> = needed.iter().filter(|(_, is_held)| !is_held).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let missing = model::text::list(missing);
    if rustix::process::geteuid().is_root() {
        bail!("this process is root but lacks {missing}. Run it on the node itself, or in a privileged container");
    }
    bail!("tracing needs root (this process lacks {missing}). Run the same command with sudo")
}

fn layout(btf: &Btf, conntrack: &Btf, connect: ConnectLayout) -> Result<Layout> {
    let required = |path: &str| {
        btf.offset(path).with_context(|| format!("this kernel's BTF has no field {path}, which kptrace reads"))
    };
    let optional = |path: &str| btf.offset(path).unwrap_or(ABSENT);
    let of_conntrack = |path: &str| conntrack.offset(path).unwrap_or(ABSENT);
    Ok(Layout {
        skb_head: required("sk_buff.head")?,
        skb_data: required("sk_buff.data")?,
        skb_tail: required("sk_buff.tail")?,
        skb_mac_header: required("sk_buff.mac_header")?,
        skb_network_header: required("sk_buff.network_header")?,
        skb_protocol: required("sk_buff.protocol")?,
        skb_device: required("sk_buff.dev")?,
        skb_socket: required("sk_buff.sk")?,
        skb_mark: required("sk_buff.mark")?,
        skb_input_index: required("sk_buff.skb_iif")?,
        skb_conntrack: optional("sk_buff._nfct"),
        skb_extensions: optional("sk_buff.active_extensions"),
        device_name: required("net_device.name")?,
        device_index: required("net_device.ifindex")?,
        device_mtu: required("net_device.mtu")?,
        device_namespace: required("net_device.nd_net.net")?,
        namespace_inode: required("net.ns.inum")?,
        sock_namespace: required("sock_common.skc_net.net")?,
        sock_state: required("sock_common.skc_state")?,
        sock_listener: required("sock_common.skc_listener")?,
        sock_socket: required("sock.sk_socket")?,
        socket_file: required("socket.file")?,
        file_inode: required("file.f_inode")?,
        inode_number: required("inode.i_ino")?,
        conntrack_status: of_conntrack("nf_conn.status"),
        conntrack_source: of_conntrack("nf_conn.tuplehash.tuple.src.u3"),
        conntrack_source_port: of_conntrack("nf_conn.tuplehash.tuple.src.u"),
        conntrack_destination: of_conntrack("nf_conn.tuplehash.tuple.dst.u3"),
        conntrack_destination_port: of_conntrack("nf_conn.tuplehash.tuple.dst.u"),
        conntrack_reply: conntrack.size("nf_conntrack_tuple_hash").unwrap_or(ABSENT),
        state_hook: optional("nf_hook_state.hook"),
        state_input: optional("nf_hook_state.in"),
        state_output: optional("nf_hook_state.out"),
        connect,
        ipsec_extension: btf
            .enum_names("skb_ext_id")
            .iter()
            .find(|(_, name)| *name == "SKB_EXT_SEC_PATH")
            .map_or(0, |(bit, _)| 1 << bit),
        has_drop_reason: (btf.tracepoint_arguments("kfree_skb") >= Some(3)).into(),
        // The loader sets it when it tries the cast.
        words_type: ABSENT,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(release: &str, path: &str) -> String {
        format!("{:#}", Kernel::from_btf(release.into(), Path::new(path)).err().unwrap())
    }

    #[test]
    fn a_kernel_that_cannot_trace_is_told_why() {
        assert!(error("4.15.0-213-generic", "/nonexistent").contains("4.15.0-213-generic is too old"));
        assert!(error("6.1.21-v8+", "/nonexistent").contains("CONFIG_DEBUG_INFO_BTF=y"));
        assert!(error("6.1.0", "/proc/version").contains("does not start as BTF does"));
    }

    #[test]
    fn versions_compare_by_number() {
        assert!(is_older_than("5.4.0-150", (5, 19)));
        assert!(!is_older_than("5.19.0", (5, 19)));
        assert!(!is_older_than("6.1.0-rc1", (5, 19)));
    }
}
