//! Calls into the operating system.

use std::{
    ffi::CStr,
    fs, io,
    mem::MaybeUninit,
    os::fd::{FromRawFd, OwnedFd, RawFd},
    ptr,
};

use tokio::process::Command;

/// The signals that ask the server to stop.
const STOP_SIGNALS: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// Keeps those signals pending in the child and in whatever it starts, since a service manager sends them to all
/// processes at once. Ignoring them would not do: a library such as Ray installs handlers of its own.
pub fn block_stop_signals(command: &mut Command) {
    let block = || {
        let mut set = MaybeUninit::uninit();
        // SAFETY: sigemptyset initializes the set before the others read it, and a null pointer asks for no old mask.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            for signal in STOP_SIGNALS {
                libc::sigaddset(set.as_mut_ptr(), signal);
            }
            check(libc::sigprocmask(libc::SIG_BLOCK, set.as_ptr(), ptr::null_mut())).map(drop)
        }
    };
    // SAFETY: the closure neither allocates nor locks, so it may run between fork and exec.
    unsafe { command.pre_exec(block) };
}

/// The one that such a child has been sent, unless the server ignores it.
pub fn pending_stop_signal(pid: u32) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok())?;
    STOP_SIGNALS.into_iter().find(|signal| (mask >> (signal - 1)) & 1 == 1 && !ignores(*signal))
}

/// Whether this process ignores the signal, as `nohup` arranges for SIGHUP.
pub fn ignores(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes the present one, and all zeros are a valid action too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// The effective user.
pub fn user() -> u32 {
    // SAFETY: geteuid touches no memory and cannot fail.
    unsafe { libc::geteuid() }
}

/// Makes the calling thread give way to the shards. Linux has a priority for each thread.
pub fn lower_thread_priority() {
    // SAFETY: setpriority touches no memory.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 10) };
}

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

/// An empty file with no name, which goes when its last user does and does not count against `/dev/shm`.
pub fn shared_memory() -> io::Result<OwnedFd> {
    // SAFETY: the name is a valid C string.
    let fd = check(unsafe { libc::memfd_create(c"text-gen".as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Kills a child and whatever it has started. It is no error if they have all gone.
pub fn kill_process_group(leader: u32) {
    // SAFETY: killpg touches no memory.
    unsafe { libc::killpg(leader as libc::pid_t, libc::SIGKILL) };
}

/// Whether a signal has paused the process.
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
