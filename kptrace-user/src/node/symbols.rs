//! Names the kernel function at an address.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

/// Reading the whole list takes tens of milliseconds, and holding it would take megabytes.
pub fn function_at(address: u64) -> io::Result<String> {
    let lines = BufReader::with_capacity(1 << 16, File::open("/proc/kallsyms")?);
    nearest(lines, address)?.ok_or_else(|| io::Error::other("kernel addresses are hidden (kernel.kptr_restrict)"))
}

fn nearest(mut lines: impl BufRead, address: u64) -> io::Result<Option<String>> {
    let (mut line, mut best) = (String::new(), (0, None));
    while lines.read_line(&mut line)? > 0 {
        let mut words = line.split_ascii_whitespace();
        let start = words.next().and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
        if best.0 < start && start <= address {
            // The compiler's suffixes, as in `ip_rcv_core.isra.0`, are not in the source.
            best = (start, words.nth(1).and_then(|name| name.split('.').next()).map(String::from));
        }
        line.clear();
    }
    Ok(best.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_function_is_the_last_that_starts_before_the_address() {
        let symbols = "0300 t later\t[module]\n0100 T first\n0200 t ip_rcv_core.isra.0\n";
        assert_eq!(nearest(symbols.as_bytes(), 0x2ff).unwrap().as_deref(), Some("ip_rcv_core"));
        assert_eq!(nearest("0000 T hidden\n".as_bytes(), 0x2ff).unwrap(), None);
    }
}
