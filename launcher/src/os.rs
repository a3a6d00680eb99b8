//! Calls into the operating system, with fallbacks for those that only Linux has.

use std::{
    ffi::CStr,
    fs, io,
    os::fd::{FromRawFd, OwnedFd, RawFd},
};

use tokio::process::Command;

/// Keeps `fds` open in the child, under the same numbers. No other child gets them.
pub fn inherit(command: &mut Command, fds: Vec<RawFd>) {
    let keep_open = move || {
        // SAFETY: F_SETFD touches no memory, and fails cleanly on a descriptor that is not open.
        fds.iter().try_for_each(|&fd| check(unsafe { libc::fcntl(fd, libc::F_SETFD, 0) }).map(drop))
    };
    // SAFETY: the closure neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(keep_open) };
}

/// Takes over a descriptor that the launcher was started with, and keeps it from the children.
pub fn adopt(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: F_SETFD touches no memory, and fails cleanly on a descriptor that is not open.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: it is open, and the parent passed it for the launcher alone to own.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Has the kernel kill the child when the calling thread ends, however that happens.
#[cfg(target_os = "linux")]
pub fn die_with_parent(command: &mut Command) {
    let parent = std::process::id();
    let arrange = move || {
        // SAFETY: this prctl takes a signal number and touches no memory.
        check(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) })?;
        // No signal comes if the parent had died already.
        if std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: the closure neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(arrange) };
}

/// Other systems have no such call: there, a launcher that is killed outright can leave children behind.
#[cfg(not(target_os = "linux"))]
pub fn die_with_parent(_command: &mut Command) {}

/// An empty file with no name, which goes when its last user does and does not count against `/dev/shm`.
#[cfg(target_os = "linux")]
pub fn shared_memory() -> io::Result<OwnedFd> {
    // SAFETY: the name is a valid C string.
    let fd = check(unsafe { libc::memfd_create(c"text-gen".as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

#[cfg(not(target_os = "linux"))]
pub fn shared_memory() -> io::Result<OwnedFd> {
    tempfile::tempfile().map(OwnedFd::from)
}

/// Kills a child and whatever it has started. It is no error if they have all gone.
pub fn kill_process_group(leader: u32) {
    // SAFETY: killpg touches no memory.
    unsafe { libc::killpg(leader as libc::pid_t, libc::SIGKILL) };
}

/// Whether a signal has paused the process. Always false where there is no `/proc`.
pub fn is_paused(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('T'))
}

/// The system's words for a signal, such as "Segmentation fault".
pub fn describe_signal(signal: i32) -> String {
    // SAFETY: strsignal accepts any number.
    let text = unsafe { libc::strsignal(signal) };
    if text.is_null() {
        return "unknown".into();
    }
    // SAFETY: it is a C string, valid until the next call, and the launcher has a single thread that calls.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// Counts the NVIDIA devices that this process can see, without loading the driver.
pub fn count_gpus() -> u32 {
    let names =
        fs::read_dir("/dev").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    names.filter(|name| name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok())).count() as u32
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
