//! Names the kernel function at an address.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

/// Of an address, in hexadecimal digits.
const WIDTH: usize = 16;

/// Reading the whole list takes tens of milliseconds, and holding it would take megabytes.
pub fn function_at(address: u64) -> io::Result<String> {
    let lines = BufReader::with_capacity(1 << 16, File::open("/proc/kallsyms")?);
    nearest(lines, address)?.ok_or_else(|| io::Error::other("kernel addresses are hidden (kernel.kptr_restrict)"))
}

fn nearest(mut lines: impl BufRead, address: u64) -> io::Result<Option<String>> {
    // Addresses all have one width, so they compare as text, and few of the lines need parsing.
    let wanted = format!("{address:016x}");
    let (mut line, mut best) = (Vec::new(), vec![b'0'; WIDTH]);
    while lines.read_until(b'\n', &mut line)? > 0 {
        match line.get(..WIDTH) {
            // The kernel's own symbols come first and in order, and those of modules in none.
            Some(start) if start > wanted.as_bytes() && is_own_function(&best) && is_own_function(&line) => break,
            Some(start) if start <= wanted.as_bytes() && start > &best[..WIDTH] => std::mem::swap(&mut line, &mut best),
            _ => {}
        }
        line.clear();
    }
    // The compiler's suffixes, as in `ip_rcv_core.isra.0`, are not in the source.
    let best = String::from_utf8_lossy(&best);
    Ok(best.split_ascii_whitespace().nth(2).and_then(|name| name.split('.').next()).map(String::from))
}

fn is_own_function(line: &[u8]) -> bool {
    matches!(line.get(WIDTH + 1), Some(b't' | b'T')) && !line.ends_with(b"]\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_function_is_the_last_that_starts_before_the_address() {
        let symbols =
            "0000000000000300 t later\t[module]\n0000000000000100 T first\n0000000000000200 t ip_rcv_core.isra.0\n";
        assert_eq!(nearest(symbols.as_bytes(), 0x2ff).unwrap().as_deref(), Some("ip_rcv_core"));
        assert_eq!(nearest("0000000000000000 T hidden\n".as_bytes(), 0x2ff).unwrap(), None);
    }
}
