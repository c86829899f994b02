; macOS's `system.` functions, besides those in `posix.ll`. None of its imports is variadic or takes
; an argument narrower than 32 bits, which is where Apple's convention differs from Arm's.

declare i64 @clock_gettime_nsec_np(i32)

define i64 @system.now() #0 {
  %result = call i64 @clock_gettime_nsec_np(i32 8)  ; CLOCK_UPTIME_RAW
  ret i64 %result
}

define i64 @system.coarse_now() #0 {
  %result = call i64 @clock_gettime_nsec_np(i32 9)  ; CLOCK_UPTIME_RAW_APPROX
  ret i64 %result
}

define void @system.pin(i64 %processor) #0 {
  ret void
}

define void @system.advise_huge_pages(ptr %address, i64 %bytes) #0 {
  ret void
}
