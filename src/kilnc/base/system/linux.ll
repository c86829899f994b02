; Linux's `system.` functions, besides those in `posix.ll`.

declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)
declare i32 @madvise(ptr, i64, i32)

define internal i64 @read_clock(i32 %clock) #0 {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %second_word = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %rest = load i64, ptr %second_word
  %whole = mul i64 %seconds, 1000000000
  %result = add i64 %whole, %rest
  ret i64 %result
}

define i64 @system.now() #0 {
  %result = call i64 @read_clock(i32 1)  ; CLOCK_MONOTONIC
  ret i64 %result
}

define i64 @system.coarse_now() #0 {
  %result = call i64 @read_clock(i32 6)  ; CLOCK_MONOTONIC_COARSE
  ret i64 %result
}

define void @system.pin(i64 %processor) #0 {
  %set = alloca [16 x i64]
  store [16 x i64] zeroinitializer, ptr %set
  %number = lshr i64 %processor, 6
  %within_set = and i64 %number, 15
  %word = getelementptr i64, ptr %set, i64 %within_set
  %place = and i64 %processor, 63
  %bit = shl i64 1, %place
  store i64 %bit, ptr %word
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %set)
  ret void
}

define void @system.advise_huge_pages(ptr %address, i64 %bytes) #0 {
  call i32 @madvise(ptr %address, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  ret void
}
