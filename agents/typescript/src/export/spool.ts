/**
 * The directory of batches that the tracker has not acknowledged.
 *
 * Any process with the same URL and key may send and delete any of its files, because sending a step twice has no effect.
 */

import fs from "node:fs";
import path from "node:path";

import { describeError } from "../errors.ts";
import { warnOnce } from "../internal-errors.ts";
import { parseJson } from "../json.ts";
import { generateId } from "../step-data.ts";
import type { DropCounter } from "./drop-counter.ts";

const MAX_FREE_STEP_BYTES = 256 * 2 ** 20; // paid steps are stored regardless
// Names sort paid steps first, then by age.
const FILE_NAME = /^(?<priority>[01])-\d+-[0-9a-f]+-(?<stepCount>\d+)-(?<length>\d+)\.steps$/;

export interface Batch {
  /** Encoded steps, joined by commas. */
  json: Buffer;
  stepCount: number;
  isPaid: boolean;
  /** Set once the batch is in the spool. */
  fileName?: string;
  onAcknowledged?: () => void;
}

export class Spool {
  readonly #directory: string;
  readonly #dropCounter: DropCounter;
  #totalLength = 0;

  constructor(directory: string, dropCounter: DropCounter) {
    this.#directory = directory;
    this.#dropCounter = dropCounter;
  }

  /** Stores `batch` unless it is stored, and returns whether it is. */
  writeBatch(batch: Batch): boolean {
    if (batch.fileName) return true;
    if (!batch.isPaid && this.#totalLength + batch.json.length > MAX_FREE_STEP_BYTES) return false;
    const name = `${batch.isPaid ? 0 : 1}-${Date.now()}-${generateId(16)}-${batch.stepCount}-${batch.json.length}.steps`;
    try {
      writeAtomically(path.join(this.#directory, name), batch.json);
    } catch (error) {
      const { code = describeError(error).type } = error as NodeJS.ErrnoException;
      warnOnce(`runtab cannot write to its spool, ${this.#directory} (${code}), so unsent steps are lost at exit.`);
      return false;
    }
    batch.fileName = name;
    this.#totalLength += batch.json.length;
    return true;
  }

  /** Returns the names of the stored batches, in the order in which to send them. */
  listFiles(): string[] {
    try {
      const names = fs.readdirSync(this.#directory).filter((name) => FILE_NAME.test(name));
      this.#totalLength = names.reduce((sum, name) => sum + Number(FILE_NAME.exec(name)?.groups?.length), 0);
      return names.toSorted();
    } catch {
      return [];
    }
  }

  /** Returns undefined if another process has sent the file, or if it is corrupt. */
  readBatch(fileName: string): Batch | undefined {
    const fields = FILE_NAME.exec(fileName)?.groups;
    const batch = {
      json: Buffer.alloc(0),
      stepCount: Number(fields?.stepCount),
      isPaid: fields?.priority === "0",
      fileName,
    };
    try {
      batch.json = fs.readFileSync(path.join(this.#directory, fileName));
    } catch {
      return undefined;
    }
    if (batch.json.length && parseJson(`[${batch.json.toString()}]`)) return batch;
    const category = batch.isPaid ? "paid_steps" : "steps";
    this.#dropCounter.increment(category, "unreadable", "a spool file is corrupt", batch.stepCount);
    this.deleteBatch(batch);
    return undefined;
  }

  deleteBatch(batch: Batch): void {
    if (!batch.fileName) return;
    this.#totalLength -= batch.json.length;
    try {
      fs.unlinkSync(path.join(this.#directory, batch.fileName));
    } catch {
      // Another process has sent it too.
    }
  }
}

/** Writes a file that only its owner can read, and that no reader sees partly written. */
export function writeAtomically(filePath: string, data: string | Buffer): void {
  const temporaryPath = `${filePath}.${generateId(8)}.tmp`;
  fs.mkdirSync(path.dirname(filePath), { recursive: true, mode: 0o700 });
  try {
    fs.writeFileSync(temporaryPath, data, { mode: 0o600 });
    fs.renameSync(temporaryPath, filePath);
  } catch (error) {
    fs.rmSync(temporaryPath, { force: true });
    throw error;
  }
}
