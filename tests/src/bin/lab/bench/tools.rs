//! What the benchmarks share.

use std::{
    env, fmt, fs,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::Process,
    network::plan::{Node, POD_PORT},
    watch,
};
use socket2::{Domain, SockRef, Socket, Type};

pub use kptrace_lab::load::{Stream, forget_closed_connections};

pub const RUNS: usize = 21;

/// This build, after the one that `KPTRACE_BEFORE` may name.
pub fn builds() -> Result<Vec<(&'static str, PathBuf)>> {
    let before = env::var_os("KPTRACE_BEFORE").map(|path| ("The other build", path.into()));
    Ok(before.into_iter().chain([("This build", watch::binary()?)]).collect())
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The median, with the quartiles.
pub struct Spread([f64; 3]);

impl Spread {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self([1, 2, 3].map(|part| samples[(samples.len() - 1) * part / 4]))
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [lower, median, upper] = self.0;
        write!(f, "{median:.1} ({lower:.1} to {upper:.1})")
    }
}

/// Prints a table of one measurement, in milliseconds, in each mode.
pub fn time_in_each_mode(
    prepare: impl Fn(&mut Lab) -> Result<()>,
    sample: impl Fn(&Lab) -> Result<Duration>,
) -> Result<()> {
    println!("| Mode | Milliseconds, median of {RUNS} (quartiles) |\n|---|---|");
    for mode in Mode::ALL {
        let mut lab = Lab::start(mode)?;
        prepare(&mut lab)?;
        let samples = (0..RUNS).map(|_| sample(&lab).map(milliseconds)).collect::<Result<_>>()?;
        println!("| {mode} | {} |", Spread::of(samples));
    }
    Ok(())
}

/// The processor time that a process's threads have used.
pub fn cpu_time(process: &Process) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{}/task", process.pid()))? {
        // A thread may end between the listing and the reading.
        let numbers = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        total += Duration::from_nanos(numbers.split(' ').next().and_then(|first| first.parse().ok()).unwrap_or(0));
    }
    Ok(total)
}

/// A Service whose pod's socket this process holds, so that one thread can be both ends.
pub struct Echo {
    pub listener: TcpListener,
    pub address: SocketAddr,
}

impl Echo {
    pub const NODE_PORT: u16 = 30100;

    pub fn add(lab: &mut Lab) -> Result<Self> {
        Self::add_on(lab, Node::Master1)
    }

    /// With its pod on `node`. It is reached through master1 all the same.
    pub fn add_on(lab: &mut Lab, node: Node) -> Result<Self> {
        let (name, offset) = (format!("echo{}", node.number()), node.number() - 1);
        let (node_port, cluster_ip) = (Self::NODE_PORT + u16::from(offset), 20 + offset);
        lab.apply_pod(Pod { name: name.clone(), app: name.clone(), node, serves: false, ..Pod::default() })?;
        let app = name.clone();
        lab.apply_service(Service { name: name.clone(), app, node_port, cluster_ip, ..Service::default() })?;
        lab.sync()?;
        let pod = lab.network.host(&name)?;
        [lab.master1(), lab.client(), pod].into_iter().try_for_each(forget_closed_connections)?;
        let listener = pod.in_network(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, POD_PORT))?))?;
        Ok(Self { listener, address: Node::Master1.port(node_port) })
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { listener: self.listener.try_clone()?, address: self.address })
    }

    /// Connects from the calling thread's network. Dropping the client's end resets the connection.
    pub fn connect(&self) -> Result<(TcpStream, TcpStream)> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.connect(&self.address.into())?;
        let client = TcpStream::from(socket);
        SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
        Ok((client, self.listener.accept()?.0))
    }
}
