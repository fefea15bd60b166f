//! Walks one bucket of a bbolt file, read-only. Any fault in the file gives `None`, never a panic or a loop.

use std::{
    collections::HashSet,
    fs::File,
    io::{Read, Seek, SeekFrom},
};

const MAGIC: u32 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BUCKET_HEADER: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;

type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Option<()>;

fn bytes<const N: usize>(data: &[u8], at: usize) -> Option<[u8; N]> {
    data.get(at..)?.first_chunk().copied()
}

fn u32_at(data: &[u8], at: usize) -> Option<usize> {
    usize::try_from(u32::from_le_bytes(bytes(data, at)?)).ok()
}

fn u64_at(data: &[u8], at: usize) -> Option<u64> {
    bytes(data, at).map(u64::from_le_bytes)
}

fn read_at(mut file: &File, offset: u64, into: &mut [u8]) -> Option<()> {
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(into)).ok()
}

pub struct Database<'a> {
    file: &'a File,
    page_size: u64,
    root: u64,
}

impl<'a> Database<'a> {
    pub fn open(file: &'a File) -> Option<Self> {
        let meta = |offset: u64| {
            let mut page = [0; 80];
            read_at(file, offset, &mut page)?;
            let (page_size, root, transaction) = (u32_at(&page, 24)? as u64, u64_at(&page, 32)?, u64_at(&page, 64)?);
            (bytes(&page, 16) == Some(MAGIC.to_le_bytes())).then_some((transaction, page_size, root))
        };
        let first = meta(0)?;
        let (_, page_size, root) = first.max(meta(first.1)?);
        Some(Self { file, page_size, root })
    }

    fn page(&self, id: u64) -> Option<Vec<u8>> {
        let (offset, mut header) = (id.checked_mul(self.page_size)?, [0; PAGE_HEADER]);
        read_at(self.file, offset, &mut header)?;
        let length = (u32_at(&header, 12)? as u64 + 1).checked_mul(self.page_size)?;
        let mut page = vec![0; usize::try_from(length.min(self.file.metadata().ok()?.len())).ok()?];
        read_at(self.file, offset, &mut page).map(|()| page)
    }

    /// Visits the entries beneath a page, in key order.
    fn walk(&self, first: Vec<u8>, visit: Visit<'_>) -> Option<()> {
        let (mut page, mut waiting, mut seen) = (first, Vec::new(), HashSet::new());
        loop {
            let count = usize::from(u16::from_le_bytes(bytes(&page, 10)?));
            let elements = (0..count).map(|index| PAGE_HEADER + index * ELEMENT);
            match u16::from_le_bytes(bytes(&page, 8)?) {
                BRANCH => waiting.extend(elements.rev().map(|at| u64_at(&page, at + 8))),
                LEAF => {
                    for at in elements {
                        let (key, rest) =
                            page.get(at + u32_at(&page, at + 4)?..)?.split_at_checked(u32_at(&page, at + 8)?)?;
                        visit(key, rest.get(..u32_at(&page, at + 12)?)?)?;
                    }
                }
                _ => return None,
            }
            let Some(next) = waiting.pop() else { return Some(()) };
            page = self.page(next.filter(|id| seen.insert(*id))?)?;
        }
    }

    pub fn for_each_in(&self, bucket: &[u8], visit: Visit<'_>) -> Option<()> {
        let mut header = None;
        self.walk(self.page(self.root)?, &mut |name, value| {
            if name == bucket {
                header = Some(value.to_vec());
            }
            Some(())
        })?;
        let header = header?;
        match u64_at(&header, 0)? {
            // A small bucket's only page follows its header.
            0 => self.walk(header.get(BUCKET_HEADER..)?.to_vec(), visit),
            root => self.walk(self.page(root)?, visit),
        }
    }
}
