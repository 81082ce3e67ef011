use std::fs;
use std::io::ErrorKind;

use lowtide_timeline::{
    By, Malformed, Peaks, Timeline, create_atomically, from_bytes, load, to_bytes, usage,
    write_atomically,
};

use super::MIB;

/// Never edit this file: it stands for those that users have saved.
const VERSION_1: &str = include_str!("../data/version-1.lowtide");

fn read(text: &str) -> Result<Timeline, Malformed> {
    from_bytes(text.as_bytes())
}

#[test]
fn version_1_still_opens() {
    let timeline = read(VERSION_1).unwrap();
    let [gpu, cpu] = &timeline.traces[..] else { panic!("two traces") };
    assert_eq!((gpu.device.to_string(), gpu.capacity), ("cuda:1".into(), Some(64 * MIB)));
    assert_eq!(gpu.peaks(), Peaks { active: 20 * MIB + 1024, reserved: 22 * MIB });
    assert_eq!(cpu.peaks(), Peaks { active: 100, reserved: 4096 });
    assert_eq!(timeline.main_trace(), Some(gpu));
    let largest = |by| {
        let usage = usage(gpu, &timeline.labels, by).remove(0);
        (usage.name, usage.at_peak, usage.allocated, usage.count)
    };
    assert_eq!(largest(By::Kind), ("activations".into(), 16 * MIB, 16 * MIB, 1));
    assert_eq!(largest(By::Module), ("fc".into(), 20 * MIB, 24 * MIB, 3));
    assert_eq!(largest(By::Phase), ("forward".into(), 16 * MIB + 1024, 16 * MIB + 1024, 2));
    assert_eq!(largest(By::Line).0, "train.py:12 (step)");
}

#[test]
fn version_1_is_what_is_written() {
    let written = String::from_utf8(to_bytes(&read(VERSION_1).unwrap())).unwrap();
    assert_eq!(written.trim_end(), VERSION_1.replace(['\r', '\n'], ""));
}

#[test]
fn an_editors_touches_and_unknown_keys_do_no_harm() {
    let edited = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    assert_eq!(read(&edited.replace(r#""notes""#, r#""later":[{}],"notes""#)), read(VERSION_1));
}

#[test]
fn every_prefix_is_cut() {
    for length in 1..VERSION_1.trim_end().len() {
        assert_eq!(read(&VERSION_1[..length]), Err(Malformed::Cut), "{length}");
    }
}

#[test]
fn a_newer_version_asks_for_an_upgrade() {
    assert_eq!(read(r#"{"format":"lowtide","version":2}"#), Err(Malformed::Version(2)));
    assert_eq!(read(&VERSION_1.replace(r#"n":1,"#, r#"n":3,"#)), Err(Malformed::Version(3)));
}

#[test]
fn each_fault_is_named() {
    for (good, bad, cause) in [
        (r#"[60,"free",1]"#, r#"[60,"free",2]"#, "event 9 cannot follow"),
        (r#"[60,"free",1]"#, r#"[60,"free",4294967297]"#, "event 9 cannot follow"),
        (r#"[70,"alloc",3]"#, r#"[70,"alloc",0]"#, "event 10 cannot follow"),
        (r#""release",1"#, r#""release",2"#, "event 12 cannot follow"),
        (r#""phase",2"#, r#""phase",99"#, "no name 99"),
        (r#""scratch",0,0,0,1"#, r#""scratch",0,0,0,9"#, "no stack 9"),
        (r#""reserved",4096"#, r#""reserved",18446744073709551615"#, "impossibly large"),
        ("[1000,1024", "[1000,18446744073709551615", "impossibly large"),
        (r#""opening":2"#, r#""opening":15"#, "opening is longer"),
        ("cuda:1", "tpu", "none of cpu"),
        ("defer", "dither", "unknown variant"),
    ] {
        let error = read(&VERSION_1.replace(good, bad)).unwrap_err().to_string();
        assert!(error.starts_with("it is damaged") && error.contains(cause), "{bad}: {error}");
    }
}

#[test]
fn other_json_is_foreign() {
    for text in ["{}", r#"{"log_history": [], "version": "1.0"}"#, r#"{"format":"pt"}"#, "[1]"] {
        assert!(matches!(read(text), Err(Malformed::Foreign(_))), "{text}");
    }
}

#[test]
fn a_save_replaces_the_whole_file_or_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (path, timeline) = (folder.path().join("step.lowtide"), read(VERSION_1).unwrap());
    write_atomically(&path, b"old").unwrap();
    write_atomically(&path, &to_bytes(&timeline)).unwrap();
    assert_eq!(
        create_atomically(&path, b"new").unwrap_err().source.kind(),
        ErrorKind::AlreadyExists
    );
    assert!(write_atomically(folder.path(), b"").is_err());
    let error = write_atomically(&folder.path().join("no/step"), b"").unwrap_err();
    assert!(error.source.kind() == ErrorKind::NotFound && !error.to_string().contains(".lowtide-"));
    assert_eq!(load(&path).unwrap(), timeline);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn a_save_keeps_links_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("file"), folder.path().join("link"));
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&file, &link).unwrap();
    write_atomically(&link, b"new").unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::read(&file).unwrap(), b"new");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
}
